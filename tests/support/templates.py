"""Chat templates that write reasoning and tool calls as current families do, cut down to those parts."""

from support import tiny
from support.spy import END, spied

_TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
_EACH = "{% for call in message.tool_calls or [] %}{% set f = call.function %}CALL{% endfor %}"
_ARGUMENTS = "{% for key, value in f.arguments.items() %}ARGUMENT{% endfor %}"


def with_calls(call):
    """ChatML that lists the tools, and writes each of a message's calls, `f`, as `call` does."""
    calls = _EACH.replace("CALL", call)
    return _TOOLS + tiny.CHATML.replace(" + '<|im_end|>", " }}" + calls + "{{ '<|im_end|>")


def each_argument(argument):
    return _ARGUMENTS.replace("ARGUMENT", argument)


HERMES = with_calls("<tool_call>\n{{ f | tojson }}\n</tool_call>")
LISTS_TOOLS = _TOOLS + tiny.CHATML
# Like Qwen3's, which closes an empty block to turn reasoning off, and like DeepSeek-R1's, which opens one.
MAY_THINK = (
    LISTS_TOOLS + "{{ '<think>\n\n</think>\n\n' if add_generation_prompt and enable_thinking is false }}"
)
MUST_THINK = LISTS_TOOLS + "{{ '<think>\n' if add_generation_prompt }}"


def model_with(checkpoint, template=tiny.CHATML, special=(), plain=(), **changes):
    """The spied tiny model, with added tokens in the embedding's spare rows."""
    theirs = tiny.byte_tokenizer()
    theirs.add_tokens(list(special), special_tokens=True)
    theirs.add_tokens(list(plain))
    json = theirs.backend_tokenizer.to_str()
    return spied(checkpoint, tokenizer_json=json, chat_template=template, **changes)


def say(model, text):
    """Make `text` the next reply. The text of a special token is that token."""
    model.engine.say([*model.tokenizer.encode(text, special=True), END])
