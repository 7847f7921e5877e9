"""The fields of a request, each honoured or refused."""

import base64
import io
import json

import openai
import psutil
import pytest
from PIL import Image

import qnn_llama
from qnn_llama.cli import main
from qnn_llama.memory import release_freed_memory
from support.serving import ask, send, serving, streamed_text
from support.spy import END, spied
from support.templates import LISTS_TOOLS, MAY_THINK, MUST_THINK, model_with, say
from support.vision import photo, save_seeing_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
QUESTION = {"role": "user", "content": "Hi"}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture(scope="module")
def shared_model(checkpoint):
    return model_with(checkpoint, MAY_THINK, special=["<tag>"])


@pytest.fixture
def model(shared_model):
    yield shared_model
    shared_model.engine.say([])


@pytest.fixture(scope="module")
def client(shared_model):
    with serving(shared_model) as client:
        yield client


def content(response):
    return response.choices[0].message.content


def test_reasoning_has_a_field_of_its_own(model, client):
    say(model, "<think>\nhm\n</think>\n\nYes")
    message = ask(client, max_tokens=None).choices[0].message
    chunks = list(ask(client, max_tokens=None, stream=True))
    streamed = "".join(getattr(chunk.choices[0].delta, "reasoning_content", "") for chunk in chunks)
    assert (message.reasoning_content, message.content) == (streamed, streamed_text(chunks)) == ("hm", "Yes")
    limited = ask(client, extra_body={"thinking_token_budget": 2}, max_tokens=17).choices[0].message
    assert limited.reasoning_content == "h"


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"template_args": {"enable_thinking": False}}),
        ({"reasoning_effort": "none"}, {"template_args": {"enable_thinking": False}}),
        ({"logit_bias": {"70": 3}, "frequency_penalty": 1}, {"logit_bias": {70: 3}, "frequency_penalty": 1}),
        ({"presence_penalty": -2}, {"presence_penalty": -2}),
        ({"guided_choice": ["a", "b"]}, {"choice": ["a", "b"]}),
        ({"structured_outputs": {"regex": "[0-9]{4}"}}, {"regex": "[0-9]{4}"}),
        ({"guided_json": '{"const": 1}'}, {"json_schema": {"const": 1}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"const": 1}}},
            {"json_schema": {"const": 1}},
        ),
        ({"response_format": {"type": "json_object", "schema": {"const": 1}}}, {"json_schema": {"const": 1}}),
    ],
)
def test_a_field_does_what_the_sessions_option_does(model, client, fields, options):
    expected = model.session().chat("Hi", max_new_tokens=12, **options).text
    assert content(ask(client, extra_body=fields)) == expected != content(ask(client))


def test_each_clients_way_to_set_thinking_reaches_the_template(checkpoint):
    switches = {
        "unset": [{}, {"reasoning": {"summary": "auto"}}, {"reasoning_effort": ""}],
        "True": [
            {"reasoning_effort": "medium"},
            {"reasoning": {"effort": "low"}},
            {"reasoning": {"max_tokens": 9}},
            {"enable_thinking": True},
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            {"think": "high"},
        ],
        "False": [
            {"reasoning": {"effort": "none"}},
            {"reasoning": {"enabled": False}},
            {"enable_thinking": False, "reasoning_effort": "high"},
            {"thinking": {"type": "disabled"}},
            {"think": False},
        ],
    }
    for variable in ("enable_thinking", "thinking"):
        model = model_with(checkpoint, f"{LISTS_TOOLS}{{{{ {variable} | default('unset') }}}}")
        with serving(model) as client:
            for shown, requests in switches.items():
                prompt = f"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n{shown}"
                expected = model.session().complete(prompt, max_new_tokens=1, logprobs=0).logprobs[0].logprob
                for fields in requests:
                    (choice,) = ask(client, max_tokens=1, logprobs=True, extra_body=fields).choices
                    assert choice.logprobs.content[0].logprob == pytest.approx(expected, abs=1e-5), fields


def test_thinking_for_a_model_that_has_no_switch(checkpoint):
    with serving(model := model_with(checkpoint, MUST_THINK)) as client:
        for fields, reasoning in [
            ({"reasoning_effort": "medium"}, "hmm"),
            ({"reasoning": {"max_tokens": 1}}, "h"),
            ({"reasoning": {"exclude": True}}, None),
            ({"enable_thinking": False}, None),
        ]:
            say(model, "hmm</think>Yes")
            message = ask(client, max_tokens=20, extra_body=fields).choices[0].message
            assert getattr(message, "reasoning_content", None) == reasoning, fields


def test_special_tokens_as_text(model, client):
    say(model, "a<tag>b")
    assert [content(ask(client, extra_body={"skip_special_tokens": skip})) for skip in (True, False)] == [
        "ab",
        "a<tag>b",
    ]


def test_harmless_values(model, client):
    called = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "f", "arguments": ""}}],
    }
    nulls = dict.fromkeys(
        ["n", "tools", "tool_choice", "logprobs", "stream", "top_p", "echo", "stream_options"]
    )
    for fields in [
        {"top_k": -1, "max_tokens": -1, "stop": "", "best_of": 1, "user": "a", "min_tokens": 0},
        {"stop": [""], "tools": [], "logit_bias": {}, "stop_token_ids": [], "max_completion_tokens": -1},
        {"messages": [QUESTION, called, {"role": "tool", "content": [{"type": "text", "text": "a"}]}]},
        {
            "reasoning_effort": "low",
            "reasoning": None,
            "thinking": {"type": "enabled", "budget_tokens": 1024},
        },
        {"model": 5, "messages": [{"role": "user", "content": [{"type": "input_text", "text": "a"}]}]},
        nulls,
    ]:
        say(model, "Yes")
        assert content(ask(client, extra_body=fields)) == "Yes"


@pytest.mark.parametrize(
    "fields",
    [
        {"min_tokens": 5},
        {"ignore_eos": True},
        {"stop_token_ids": [1]},
        {"prompt_logprobs": 0},
        {"no_repeat_ngram_size": 2},
        {"best_of": 2},
        {"chat_template": "a"},
        {"add_special_tokens": True},
        {"add_generation_prompt": False},
        {"structured_outputs": {"grammar": "a"}},
        {"documents": [{"text": "a"}]},
        {"reasoning_effort": "off"},
        {"regex": "a"},
        {"messages": [QUESTION, {"role": "assistant", "function_call": {"name": "f"}}, QUESTION]},
        {"messages": [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}, "text": ""}]}]},
        {"messages": [{"role": "user", "content": [{"image_url": {"url": "data:"}, "text": ""}]}]},
        {"top_logprobs": 2},
        {"guided_regex": "a", "response_format": {"type": "json_object"}},
    ],
)
def test_what_cant_be_done_is_refused_by_name(client, fields):
    with pytest.raises(openai.BadRequestError, match=list(fields)[-1]):
        ask(client, extra_body=fields)


def test_a_schema_of_chained_references_is_refused_and_the_server_goes_on(client):
    links = {
        f"d{i}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(1000)
    }
    schema = {"$ref": "#/$defs/d0", "$defs": links | {"d1000": {}}}
    with pytest.raises(openai.BadRequestError, match=r"\$ref"):
        ask(client, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})
    assert content(ask(client))


def test_a_response_format_leaves_room_for_a_call(model, client):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": 1}}}
    for text, finish_reason in [('{"name": "f", "arguments": {}}', "tool_calls"), ("1", "stop")]:
        say(model, text)
        reply = ask(client, tools=TOOLS, response_format=wanted, max_tokens=None)
        assert reply.choices[0].finish_reason == finish_reason


@pytest.mark.parametrize(("strict", "given", "kept"), [(True, 7, False), (True, 2, True), (False, 7, False)])
def test_a_tool_gets_arguments_that_fit(model, client, strict, given, kept):
    parameters = {"properties": {"a": {"enum": [1, 2]}, "b": {"const": "é"}}, "required": ["a", "b"]}
    function = {"name": "f", "strict": strict, "parameters": parameters | {"additionalProperties": False}}
    say(model, said := json.dumps({"name": "f", "arguments": {"b": "é", "a": given}}, ensure_ascii=False))
    reply = ask(client, tools=[{"type": "function", "function": function}], max_tokens=None)
    (call,) = reply.choices[0].message.tool_calls
    arguments = json.loads(call.function.arguments)
    assert (list(arguments.items()) == list(json.loads(said)["arguments"].items())) == kept
    assert arguments["a"] in ([given] if kept else [1, 2])


def test_a_last_message_of_the_assistant_is_continued(model, client):
    messages = [QUESTION, {"role": "assistant", "content": "It is"}]
    expected = model.session().complete(
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nIt is", max_new_tokens=12
    )
    assert content(ask(client, messages=messages)) == expected.text
    explicit = {"continue_final_message": True, "add_generation_prompt": False, "echo": True}
    assert content(ask(client, messages=messages, extra_body=explicit)) == "It is" + expected.text
    closed = model.session().chat(messages, max_new_tokens=12)
    assert content(ask(client, messages=messages, extra_body={"add_generation_prompt": True})) == closed.text


def test_n_choices_with_logprobs_streaming_and_not(model, client):
    fields = {"n": 2, "seed": 3, "temperature": 1, "logprobs": True, "top_logprobs": 2, "max_tokens": 5}
    whole = ask(client, **fields)
    type(whole).model_validate(whole.to_dict())
    chunks = [chunk.choices[0] for chunk in ask(client, stream=True, **fields)]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (21, 10)
    for index, choice in enumerate(whole.choices):
        expected = model.session().chat("Hi", seed=3 + index, temperature=1, logprobs=2, max_new_tokens=5)
        streamed = [each for c in chunks if c.index == index and c.logprobs for each in c.logprobs.content]
        assert choice.message.content == expected.text
        for scores in (choice.logprobs.content, streamed):
            assert bytes(b for each in scores for b in each.bytes).decode(errors="replace") == expected.text
            assert [[t.logprob for t in (each, *each.top_logprobs)] for each in scores] == [
                pytest.approx([t.logprob for t in (each, *each.top)], abs=1e-4) for each in expected.logprobs
            ]


def test_a_list_of_prompts_with_echo(model, client):
    fields = {"model": "tiny", "prompt": ["Once", "Up"], "temperature": 0, "echo": True}
    answer = client.completions.create(**fields, n=2, max_tokens=3)
    texts = [prompt + model.session().complete(prompt, max_new_tokens=3).text for prompt in ("Once", "Up")]
    assert [(choice.index, choice.text) for choice in answer.choices] == [
        (i, texts[i // 2]) for i in range(4)
    ]
    scored = client.completions.create(**fields, max_tokens=0, logprobs=0).choices[0]
    assert (scored.text, scored.logprobs.tokens, scored.logprobs.text_offset) == (
        "Once",
        [*"Once"],
        [0, 1, 2, 3],
    )
    assert scored.logprobs.token_logprobs == [None, *(each.logprob for each in model.session().score("Once"))]


def test_an_echo_ends_with_the_end_tokens_logprob(client):
    body = {"prompt": "Once", "echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {END: 100}}
    (choice,) = json.load(send(client, json.dumps(body), "/v1/completions").getresponse())["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("Once", [*"Once", "<|im_end|>"])


@pytest.mark.parametrize(("caches", "kept"), [(None, True), (1, False)])
def test_clients_that_take_turns_keep_their_caches(checkpoint, caches, kept):
    model, system = spied(checkpoint), {"role": "system", "content": "Be brief."}
    chats, prefilled = [[system], [system], [system]], []
    with serving(model, caches=caches) as client:
        for _ in range(3):
            for name, messages in zip("abc", chats, strict=True):
                messages.append({"role": "user", "content": name * 9})
                reply = ask(client, messages=messages, max_tokens=4, extra_body={"guided_regex": "[a-z]{4}"})
                assert content(reply) == model.session().chat(messages, regex="[a-z]{4}").text
                messages.append({"role": "assistant", "content": content(reply)})
                prefilled.append(reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens)
        assert (
            ask(
                client, messages=messages, extra_body={"cache_salt": "a"}
            ).usage.prompt_tokens_details.cached_tokens
            == 0
        )
    assert prefilled[1:3] == [len("bbbbbbbbb#\n#assistant\n")] * 2  # the system prompt is shared
    assert (max(prefilled[3:]) == len("x#\n#user\naaaaaaaaa#\n#assistant\n")) == kept


def test_a_conversation_stays_in_its_cache_though_its_template_drops_the_empty_reasoning(checkpoint):
    model, fields = model_with(checkpoint, MAY_THINK), {"chat_template_kwargs": {"enable_thinking": False}}
    other = [{"role": "user", "content": "Another client's long question"}]
    with serving(model, caches=2) as client:
        ask(client, messages=other, max_tokens=1)
        for turns in range(3):
            ask(
                client,
                messages=[QUESTION, {"role": "assistant", "content": "a"}] * turns + [QUESTION],
                extra_body=fields,
            )
        usage = ask(client, messages=other, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


def test_an_image_from_a_data_url_or_the_command_line(tmp_path, capsys):
    save_seeing_model(tmp_path, "smolvlm")
    (picture := photo(70, 30, 1)).save(file := io.BytesIO(), "PNG")
    (path := tmp_path / "a.png").write_bytes(file.getvalue())

    def asking(part):
        return [{"role": "user", "content": [part, {"type": "text", "text": "Hi"}]}]

    with qnn_llama.load(tmp_path, "float", context=256) as model, serving(model) as client:
        expected = model.session().chat("Hi", images=[picture], max_new_tokens=12, logprobs=0)
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        for more in ({}, {"text": ""}):
            part = {"type": "image_url", "image_url": {"url": url}} | more
            answer = ask(client, messages=asking(part), logprobs=True, extra_body={"cache_salt": str(more)})
            assert [each.logprob for each in answer.choices[0].logprobs.content] == [
                e.logprob for e in expected.logprobs
            ]
        for part in [
            {"type": "image", "image": str(path)},
            {"type": "image_url", "image_url": {"url": str(path)}},
        ]:
            with pytest.raises(openai.BadRequestError, match="image_url"):
                ask(client, messages=asking(part))
    capsys.readouterr()
    with pytest.raises(SystemExit):
        main(
            [
                "run",
                str(tmp_path),
                "Hi",
                "--engine=float",
                "--context=256",
                f"--image={path}",
                "--max-new-tokens=12",
            ]
        )
    assert capsys.readouterr().out == expected.text + "\n"


def test_the_memory_that_large_images_took_is_given_back(tmp_path):
    def sent(side):
        Image.new("RGBA", (side, side), (side % 256, 0, 0, 128)).save(
            file := io.BytesIO(), "PNG", compress_level=1
        )
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]

    save_seeing_model(tmp_path, "smolvlm")
    small, large = sent(64), sent(6000)
    with qnn_llama.load(tmp_path, "float", context=256) as model, serving(model) as client:
        ask(client, messages=small, max_tokens=1)
        release_freed_memory()
        before = psutil.Process().memory_info().rss
        ask(client, messages=large, max_tokens=1)
        assert psutil.Process().memory_info().rss - before < 4 * 6000**2  # one copy of its pixels
