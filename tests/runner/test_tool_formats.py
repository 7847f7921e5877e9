"""Each family's way to call a tool is recognised from its template, read, and written back."""

import json

import jsonschema
import pytest

from qnn_llama import UsageError
from support import tiny
from support.templates import HERMES, LISTS_TOOLS, MAY_THINK, each_argument, model_with, say, with_calls
from support.tool_calls import BOUNDED, MAIL, TICKET, WRITERS, ZOD, Ticket, taking, tool

PROPERTIES = {"text": {"type": "string"}, "count": {"type": "integer"}, "more": {"type": "array"}}
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"properties": PROPERTIES}}}]
ARGUMENTS = {"text": "12", "count": 2, "more": [True, {"a": "é]}"}]}
BODY = json.dumps(ARGUMENTS, ensure_ascii=False)
CALL = f'{{"name": "find", "arguments": {BODY}}}'
PYTHON = """find(text='12', count=2, more=[True, {"a": "é]}"}])"""
PHI = "{% for m in messages if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endfor %}" + tiny.CHATML
GEMMA_TOKENS = ["<|tool_call>", "<tool_call|>", '<|"|>']

# A template, its special tokens, and a reply with two calls.
FAMILIES = {
    "hermes": (HERMES, ["<tool_call>", "</tool_call>"], f"<tool_call>\n{CALL}\n</tool_call>\n" * 2),
    "smollm3": ("<tool_call>" + LISTS_TOOLS, [], f"<tool_call>\n{CALL}\n</tool_call>" * 2),
    "arguments as text": (
        with_calls('<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments }}}</tool_call>'),
        [],
        f"<tool_call>{CALL}</tool_call>" * 2,
    ),
    "llama 3": (
        with_calls('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
        ["<|python_tag|>"],
        f"<|python_tag|>{CALL}; {CALL}".replace("arguments", "parameters"),
    ),
    "llama 3.2": (
        with_calls("[{{ f.name }}(" + each_argument("{{ key }}={{ value | tojson }}, ") + ")]"),
        [],
        f"[{PYTHON}, {PYTHON}]",
    ),
    "mistral": (
        with_calls("[TOOL_CALLS][{{ f | tojson }}]"),
        ["[TOOL_CALLS]"],
        f"[TOOL_CALLS] [{CALL}, {CALL}]",
    ),
    "ministral": (
        with_calls("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        ["[TOOL_CALLS]", "[ARGS]"],
        f"[TOOL_CALLS]find[ARGS]{BODY}" * 2,
    ),
    "phi": (PHI, ["<|tool_call|>", "<|/tool_call|>"], f"functools[{CALL}, {CALL}]"),
    "lfm2": (
        LISTS_TOOLS,
        ["<|tool_call_start|>", "<|tool_call_end|>"],
        f"<|tool_call_start|>[{PYTHON}, {PYTHON.replace('True', 'true')}]<|tool_call_end|>",
    ),
    "olmo 3": (
        with_calls(
            "<function_calls>{{ f.name }}("
            + each_argument("{{ key }}={{ value | tojson }}, ")
            + ")</function_calls>"
        ),
        [],
        f"<function_calls>{PYTHON}\n{PYTHON}</function_calls>",
    ),
    "qwen3.5": (
        with_calls(
            "<tool_call>\n<function={{ f.name }}>\n"
            + each_argument("<parameter={{ key }}>\n{{ value }}\n</parameter>\n")
            + "</function>\n</tool_call>"
        ),
        [],
        "<tool_call>\n<function=find>\n<parameter=text>\n12\n</parameter>\n<parameter=count>\n2\n</parameter>\n"
        '<parameter=more>\n[true, {"a": "é]}"}]\n</parameter>\n</function>\n</tool_call>\n' * 2,
    ),
    "gemma 4": (
        with_calls(
            "<|tool_call>call:{{ f.name }}{{ '{' }}"
            + each_argument('{{ key }}:<|"|>{{ value }}<|"|>')
            + "}<tool_call|>"
        ),
        GEMMA_TOKENS,
        '<|tool_call>call:find{count:2,more:[true,{a:<|"|>é]}<|"|>}],text:<|"|>12<|"|>}<tool_call|>' * 2,
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_are_read_and_reach_the_next_prompt(checkpoint, family):
    template, special, text = FAMILIES[family]
    model = model_with(checkpoint, template, special, context=512)
    session = model.session()
    say(model, "Sure. " + text)
    reply = session.chat("Hi", tools=TOOLS)
    assert reply.content == "Sure."
    assert [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in reply.tool_calls] == [
        ("find", ARGUMENTS)
    ] * 2
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "none"}
    ids = model.tokenizer.encode_chat([*session.messages, result], tools=TOOLS)
    prompt = model.tokenizer.decode(ids, model.tokenizer.hidden)
    assert (prompt.count("find"), prompt.count("é]}")) == (3, 2)


def arguments_of(reply):
    return [json.loads(call["function"]["arguments"]) for call in reply.tool_calls]


def written(model, arguments):
    """A call as the model's template writes it."""
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }
    return model.tokenizer.render([call], False).split("assistant\n")[1].split("<|im_end|>")[0]


@pytest.mark.parametrize("family", WRITERS)
def test_a_call_that_fits_is_left_as_the_template_writes_it(checkpoint, family):
    model = model_with(checkpoint, *WRITERS[family], context=1024)
    for schema, arguments, choice in [(Ticket.model_json_schema(), TICKET, None), (ZOD, MAIL, "required")]:
        jsonschema.validate(arguments, schema)
        say(model, text := written(model, arguments) * (2 if choice else 1))
        reply = model.session().chat("Hi", tools=[tool(schema)], tool_choice=choice)
        assert model.tokenizer.decode(reply.tokens, model.tokenizer.hidden) == text
        assert (reply.content, arguments_of(reply)) == ("", [arguments] * (2 if choice else 1))


@pytest.mark.parametrize("family", WRITERS)
def test_arguments_fit_whatever_the_model_would_say(checkpoint, family):
    model = model_with(checkpoint, *WRITERS[family], context=512)
    tools = [tool(BOUNDED | {"additionalProperties": False}), tool(None, "other")]
    options = {"tools": tools, "tool_choice": "f", "temperature": 1, "seed": 1}
    replies = [model.session().chat("Hi", speculate=speculate, **options) for speculate in (True, False)]
    assert (replies[0].tokens, replies[0].finish_reason, replies[0].content) == (
        replies[1].tokens,
        "stop",
        "",
    )
    say(model, "So <b>. " + written(model, {"priority": "medium"}))
    replies.append(model.session().chat("Hi", tools=tools, speculate=False))
    assert replies[-1].content.startswith("So <b>.")
    for reply in replies:
        assert reply.tool_calls, reply.text
        (arguments,) = arguments_of(reply)
        jsonschema.validate(arguments, BOUNDED)


@pytest.mark.parametrize(
    ("schema", "text", "options"),
    [
        ({"enum": ["low"]}, '{"arguments": {"a": "medium"}, "name": "f"}', {}),
        ({"uniqueItems": True}, '<tool_call>{"name": "f", "arguments": {"a": [1, 1]}}</tool_call>', {}),
        ({}, '<tool_call>{"name": "f", "arguments": {"a": 12}}</tool_call>', {"max_new_tokens": 45}),
        ({}, '<tool_call>{"name": "f", "arguments": {"a": 12}}</tool_call>', {"tool_choice": "none"}),
    ],
)
def test_what_isnt_a_fitting_call_stays_text(checkpoint, schema, text, options):
    model = model_with(checkpoint, HERMES)
    say(model, text)
    reply = model.session().chat("Hi", tools=[taking(schema)], **options)
    assert (reply.content, reply.tool_calls) == (text[: options.get("max_new_tokens")], [])


@pytest.mark.parametrize(
    "text",
    [
        "<function=f>\n<parameter=a>\nx\n</parameter>\n</function>",
        "<tool_call>\n<function=f>\n<parameter=a>\nx\n</function>\n</tool_call>",
        "<tool_call><function=f><parameter=a>x</parameter></function></tool_call>",
        '{"name": "f", "arguments": {"a": "x"}}',
    ],
)
def test_a_slip_is_still_a_call(checkpoint, text):
    model = model_with(checkpoint, *WRITERS["qwen3.5"])
    say(model, text)
    reply = model.session().chat("Hi", tools=[taking({"type": "string"})])
    assert (reply.content, arguments_of(reply)) == ("", [{"a": "x"}])


@pytest.mark.parametrize(
    ("values", "choice"),
    [
        ("<parameter=a>\nx\n<parameter=b>\n2\n</parameter>\n", "auto"),
        ("<parameter=a>\nx\n</parameter>\n<parameter=b>\n2\n", "auto"),
        ("<parameter=b>\n2\n<parameter=a>\nx\n</parameter>\n", "required"),
        ("<parameter=b>\n2\n</parameter>\n<parameter=a>\nx\n", "required"),
    ],
)
def test_a_held_call_may_lack_the_end_of_a_value(checkpoint, values, choice):
    model = model_with(checkpoint, *WRITERS["qwen3.5"])
    say(model, text := f"<tool_call>\n<function=f>\n{values}</function>\n</tool_call>")
    schema = {"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
    reply = model.session().chat("Hi", tools=[tool(schema)], tool_choice=choice)
    assert (reply.text, reply.content, arguments_of(reply)) == (text, "", [{"a": "x", "b": 2}])


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_reasoning_isnt_held(checkpoint, choice):
    model = model_with(checkpoint, "<tool_call>" + MAY_THINK, plain=["<think>", "</think>"])
    thought, call = "A <tool_call> then.", '{"name": "f", "arguments": {"a": 2}}'
    say(model, f"<think>{thought}</think>\n\n<tool_call>\n{call}\n</tool_call>")
    reply = model.session().chat("Hi", tools=[taking({"const": 1})], tool_choice=choice, speculate=False)
    assert (reply.reasoning, arguments_of(reply)) == (thought, [{"a": 1}])


@pytest.mark.parametrize(("tools", "choice"), [(None, "required"), (TOOLS, "lose"), (TOOLS, {"type": "any"})])
def test_tool_choice_must_match_a_tool(checkpoint, tools, choice):
    with pytest.raises(UsageError, match="No tool in tools matches"):
        model_with(checkpoint, HERMES).session().chat("Hi", tools=tools, tool_choice=choice)


def test_a_format_that_cant_be_read_back_is_refused(checkpoint):
    model = model_with(
        checkpoint, with_calls("DO {{ f.name }}" + each_argument(" WITH {{ key }} AS {{ value }}"))
    )
    with pytest.raises(UsageError, match="read back"):
        model.session().chat("Hi", tools=TOOLS)


def test_tools_need_a_template_that_has_them(checkpoint):
    with pytest.raises(UsageError, match="no tools"):
        model_with(checkpoint).session().chat("Hi", tools=TOOLS)


def test_a_function_can_be_a_tool_as_in_transformers(checkpoint):
    def now():
        """Tells the time."""

    model = model_with(checkpoint, HERMES)
    say(model, '{"name": "now", "arguments": {}}')
    assert model.session().chat("Hi", tools=[now]).tool_calls[0]["function"]["name"] == "now"


def test_a_message_as_openais_client_returns_it(checkpoint):
    from openai.types.chat import ChatCompletionMessage

    def called(arguments):
        return [{"id": "1", "type": "function", "function": {"name": "find", "arguments": arguments}}]

    model, question = model_with(checkpoint, HERMES), {"role": "user", "content": "Hi"}
    plain = {"role": "assistant", "content": "", "tool_calls": called({"count": 2})}
    theirs = ChatCompletionMessage(role="assistant", content=None, tool_calls=called('{"count": 2}'))
    for message in (theirs, theirs.model_dump()):
        session = model.session()
        session.chat([question, message, question], tools=TOOLS, max_new_tokens=1)
        expected = tiny.byte_tokenizer(HERMES).apply_chat_template(
            [question, plain, question], TOOLS, add_generation_prompt=True
        )
        assert session.tokens == expected["input_ids"]


def test_anthropics_form_keeps_its_schema_and_a_required_call_takes_no_regex(checkpoint):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    tools = [{"name": "f", "input_schema": schema | {"additionalProperties": False}}]
    chat = model_with(checkpoint, "{{ tools | tojson if tools }}" + tiny.CHATML).session()
    assert arguments_of(chat.chat("Hi", tools=tools, tool_choice="f")) == [{"a": 1}]
    with pytest.raises(UsageError, match="Leave one out"):
        chat.chat("Hi", tools=tools, tool_choice="f", regex="a")
