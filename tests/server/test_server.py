"""The official client against a real server on a free loopback port."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest

from qnn_llama import EngineError
from qnn_llama.server.app import MAX_BODY_BYTES
from support import tiny
from support.serving import ask, send, serving, streamed_text
from support.spy import spied
from support.templates import say

TOOL_TEMPLATE = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}" + tiny.CHATML.replace(
    "{% endfor %}", "{{ message.tool_calls[0].function.arguments.city if message.tool_calls }}{% endfor %}"
)
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Lima"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "time"}},
]


@pytest.fixture
def model(checkpoint):
    return spied(checkpoint, chat_template=TOOL_TEMPLATE)


@pytest.fixture
def client(model):
    with serving(model) as client:
        yield client


def test_models(client):
    assert [(card.id, card.engine) for card in client.models.list()] == [("tiny", "float")]
    assert client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1.5, "top_p": 0.9, "seed": 4}])
def test_chat_equals_the_session_streaming_and_not(model, client, options):
    expected = model.session().chat("Hi", max_new_tokens=12, **options)
    whole = ask(client, **options)
    chunks = list(ask(client, stream=True, stream_options={"include_usage": True}, **options))
    for message in (whole, *chunks):
        type(message).model_validate(message.to_dict())
    assert whole.choices[0].message.content == streamed_text(chunks) == expected.text
    assert whole.choices[0].finish_reason == chunks[-2].choices[0].finish_reason == "length"
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (
        21,
        12,
        33,
    )
    assert [m.usage.prompt_tokens_details.cached_tokens for m in (whole, chunks[-1])] == [0, 20]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_equal_the_session_streaming_and_not(model, client):
    expected = model.session().complete("Once", max_new_tokens=16).text
    for prompt in ("Once", ["Once"], model.tokenizer.encode("Once")):
        assert (
            client.completions.create(model="tiny", prompt=prompt, temperature=0).choices[0].text == expected
        )
    chunks = client.completions.create(model="tiny", prompt="Once", temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_stop_developer_role_and_text_parts(model, client):
    say(model, "one, two")
    messages = [
        {"role": "developer", "content": "S"},
        {"role": "user", "content": [{"type": "text", "text": "U"}]},
    ]
    choice = ask(client, messages=messages, stop=", t").choices[0]
    assert (choice.message.content, choice.finish_reason) == ("one", "stop")
    assert model.tokenizer.decode(model.engine.steps[0].tokens) == "system\nS\nuser\nU\nassistant\n"


def test_response_format(client):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    messages = [{"role": "user", "content": "Hi"}]
    parsed = client.chat.completions.parse(model="tiny", messages=messages, response_format=Verdict)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    assert ask(client, response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


def test_a_tool_call_and_its_result_make_a_round_trip(model, client):
    text = 'Let me see.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    messages = [{"role": "user", "content": "Hi"}]
    say(model, text)
    whole = ask(client, tools=TOOLS, max_tokens=None)
    say(model, text)
    with client.chat.completions.stream(model="tiny", messages=messages, tools=TOOLS) as stream:
        streamed = stream.get_final_completion()
    for choice in (whole.choices[0], streamed.choices[0]):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me see.")
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
    model.engine.steps.clear()
    messages += [whole.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    ask(client, messages=messages, tools=TOOLS, max_tokens=1)
    assert "Oslotool\nrain" in model.tokenizer.decode(t for step in model.engine.steps for t in step.tokens)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_required_call_follows_its_parameters(client, choice):
    tools = TOOLS[:1] if choice == "required" else TOOLS
    (call,) = ask(client, tools=tools, tool_choice=choice, max_tokens=None).choices[0].message.tool_calls
    assert call.function.name == "weather"
    jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)


def test_tools_need_a_template_that_has_them(checkpoint):
    with serving(spied(checkpoint)) as client:
        with pytest.raises(openai.BadRequestError, match="--ignore-tools"):
            ask(client, tools=TOOLS)
        assert ask(client, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None
    with serving(spied(checkpoint), ignore_tools=True) as client:
        assert ask(client, tools=TOOLS).choices == ask(client).choices


def test_mistakes_come_in_openais_shape(client):
    for options, cause in [
        ({"temperature": -1}, "temperature"),
        ({"n": 0}, "n: "),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "image": __file__}]}]}, "only text"),
        ({"tool_choice": "required"}, "No tool"),
        ({"text": "a" * 300}, "319 tokens"),
        ({"text": "a" * 300, "stream": True}, "319 tokens"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause) as caught:
            ask(client, **options)
        assert caught.value.type == "invalid_request_error"
    assert caught.value.code == "context_length_exceeded"
    for connection, status in [
        (send(client, b"{"), 400),
        (send(client, b"[" * 5000), 400),
        (send(client, b" " * (MAX_BODY_BYTES + 1)), 413),
        (send(client, b"{}", "/v1/images"), 404),
        (send(client, b"{}", headers={"Host": "site.example"}), 403),
        (send(client, b"{}", headers={"Origin": "https://site.example"}), 403),
    ]:
        response = connection.getresponse()
        assert (response.status, set(json.load(response)["error"])) == (
            status,
            {"message", "type", "param", "code"},
        )


def test_an_engine_failure_is_reported_and_the_server_goes_on(model, client):
    expected = ask(client).choices[0].message.content
    model.engine.fail(EngineError("broke"), after=1)
    with pytest.raises(openai.InternalServerError, match="broke"):
        ask(client)
    model.engine.fail(EngineError("broke"), after=1)
    with pytest.raises(openai.APIError, match="broke"):
        list(ask(client, stream=True))
    assert ask(client).choices[0].message.content == expected


def test_an_api_key_is_checked(model):
    with serving(model, api_key="secret") as client:
        with pytest.raises(openai.AuthenticationError):
            client.models.list()
        assert ask(client.with_options(api_key="secret")).choices


@pytest.mark.parametrize("queue_size", [4, 32])
def test_twenty_clients_get_their_own_answer_or_a_429(model, queue_size):
    def options(index):
        return {"temperature": 1, "seed": index}

    expected = [model.session().chat(f"I am {i}", max_new_tokens=12, **options(i)).text for i in range(20)]
    assert len(set(expected)) == 20
    refusals, admitted = threading.Semaphore(0), min(20, queue_size + 1)

    def hold_until_all_have_asked():
        model.engine.before_step = lambda: None
        assert all(refusals.acquire(timeout=30) for _ in range(20 - admitted))

    def one_client(index):
        try:
            answer = ask(client, f"I am {index}", stream=index % 2 == 0, **options(index))
        except openai.RateLimitError:
            return refusals.release()
        return answer.choices[0].message.content if index % 2 else streamed_text(answer)

    model.engine.before_step = hold_until_all_have_asked
    with serving(model, queue_size=queue_size) as client, ThreadPoolExecutor(20) as pool:
        answers = list(pool.map(one_client, range(20)))
    assert sum(answer == right for answer, right in zip(answers, expected, strict=True)) == admitted
    assert answers.count(None) == 20 - admitted


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_go_away_free_the_engine(model, stream):
    running = threading.Event()
    model.engine.say([70])
    model.engine.before_step = lambda: (running.set(), time.sleep(0.05))
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "stream": stream})
    with serving(model, speculate=False) as client:
        connections = [send(client, body), send(client, body)]
        assert running.wait(30)
        for connection in connections:
            connection.close()
        assert ask(client, max_tokens=1).choices[0].message.content
    assert len(model.engine.steps) < 200  # either reply would take 236
