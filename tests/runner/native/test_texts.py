"""The conformance suite's texts: published tokenizers and templates, on both runners and in transformers."""

import json
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest
import transformers
import yaml
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from qnn_llama.text.conventions import CALL_FORMATS
from qnn_llama.text.spec import CallFormat, Chat
from qnn_llama.text.tokenizer import Tokenizer
from support.native import unavailable
from support.templates import LISTS_TOOLS
from support.tiny import byte_tokenizer
from support.tokenizers import ours, sentencepiece_style
from support.tool_calls import EDGES, LITERALS, NOT_LITERALS, TYPED, WRITERS, taking, tool

CASES = yaml.safe_load(Path(__file__).with_name("texts.yaml").read_text("utf-8"))


def use(both, spec, folder):
    (folder / "tokenizer.json").write_text(spec.tokenizer_json, "utf-8")
    chat = TypeAdapter(Chat).dump_python(Tokenizer(spec).chat, by_alias=True)
    return both.send("tokenizer", file=folder / "tokenizer.json", chat=chat)


def encode_chat(both, case):
    defaults = {"generation_prompt": True, "tools": [], "template_args": {}, "continues": False}
    return both.send("encode_chat", **defaults | case)


def in_parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def check_any_text(both, controls):
    @settings(max_examples=40)
    @given(
        st.lists(st.text(max_size=12) | st.sampled_from([*controls, " ", "\n\n"]), max_size=8).map("".join)
    )
    def check(text):
        for special in (False, True):
            ids = both.call("encode", text=text, special=special)
            both.call("decode", ids=ids[1:])
        encode_chat(
            both, {"messages": [{"role": role, "content": text} for role in ("user", "assistant", "user")]}
        )

    check()


@pytest.mark.parametrize("name", CASES["models"])
def test_a_published_model(both, tmp_path, name):
    try:
        folder = Path(
            snapshot_download(name, allow_patterns=["*token*.json", "*config.json", "chat_template.*"])
        )
    except OSError as error:
        unavailable(f"needs the tokenizer of {name} from the hub: {error}")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert use(both, ours(theirs).spec, tmp_path) == {"value": None}
    for text in CASES["texts"]:
        assert both.call("encode", text=text, special=False) == theirs.encode(text)
    chat, rendered = ours(theirs).chat, 0
    for case in CASES["conversations"].values():
        # transformers drops tools and calls that a template doesn't read, where we write them or refuse.
        if (ids := encode_chat(both, case).get("value")) and (
            chat.conventions.writes_calls or "tools" not in case
        ):
            messages = (
                [in_parts(each) for each in case["messages"]] if chat.content_as_parts else case["messages"]
            )
            arguments = {"tools": case.get("tools"), "return_dict": False, **case.get("template_args", {})}
            arguments["continue_final_message"] = case.get("continues", False)
            prompt = case.get("generation_prompt", True)
            assert ids == theirs.apply_chat_template(messages, add_generation_prompt=prompt, **arguments)
            rendered += 1
    assert rendered >= 4
    check_any_text(both, theirs.all_special_tokens)


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_sentencepiece_with_merges_that_spell_a_control_token(both, tmp_path, scheme):
    use(both, ours(sentencepiece_style(scheme)).spec, tmp_path)
    check_any_text(both, ["<s>", "</s>", "a", "<s"])


@pytest.mark.parametrize("template", CASES["jinja"])
def test_what_templates_use_of_jinja_and_python(both, tmp_path, template):
    use(
        both,
        ours(
            byte_tokenizer(
                "{{ tools | tojson }}{% if messages[2] and messages[2].name == 'weather' %}"
                + template
                + "{% endif %}"
            )
        ).spec,
        tmp_path,
    )
    assert encode_chat(both, CASES["conversations"]["a tool's result"])["value"]


@pytest.mark.parametrize("template", CASES["runaway"])
def test_a_runaway_template_is_an_error_and_the_runtime_lives_on(native, tmp_path, template):
    use(
        native,
        ours(byte_tokenizer("{% if messages[0].content == 'go' %}" + template + "{% endif %}")).spec,
        tmp_path,
    )
    assert "template" in encode_chat(native, {"messages": [{"role": "user", "content": "go"}]})["message"]


@pytest.mark.parametrize("form", [*CALL_FORMATS.values(), CallFormat(), CallFormat("python")], ids=str)
def test_tool_calls_are_read_and_written(both, tmp_path, form):
    tokenizer = ours(byte_tokenizer(LISTS_TOOLS))
    conventions = replace(tokenizer.conventions, calls=form, tools_in="system")
    use(both, replace(tokenizer.spec, conventions=conventions, chat_template="{{ messages }}"), tmp_path)
    encode_chat(both, CASES["conversations"]["a tool's result"])
    tools, calls = (
        CASES["conversations"]["tools"]["tools"],
        [call.replace("QUOTE", form.quote) for call in CASES["calls"]],
    )
    wrapped = [f"So {form.opening}{call}{form.closing} " * 2 for call in calls]
    assert sum(len(both.call("split_calls", text=text, tools=tools)[1]) for text in wrapped) >= 4
    parts = [form.opening, form.closing, *calls, *(call[:-3] for call in calls), "```json", *"[]{}(é ;"]

    @settings(max_examples=30)
    @given(st.lists(st.sampled_from(parts), max_size=6).map("".join))
    def check(text):
        both.call("split_calls", text=text, tools=tools)

    check()


def arguments_in(both, text, tools):
    return [
        json.loads(call["function"]["arguments"])
        for call in both.call("split_calls", text=text, tools=tools)[1]
    ]


def use_family(both, family, folder):
    use(both, ours(byte_tokenizer(WRITERS[family][0])).spec, folder)


def in_xml(text):
    return f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"


def in_json(*values):
    return " ".join(json.dumps({"name": "f", "arguments": {"a": value}}) for value in values)


@pytest.mark.parametrize(("schema", "text", "value"), TYPED)
def test_a_value_in_xml_gets_its_schemas_type(both, tmp_path, schema, text, value):
    use_family(both, "qwen3.5", tmp_path)
    assert repr(arguments_in(both, in_xml(text), [taking(schema)])) == repr([{"a": value}])


@pytest.mark.parametrize(
    "parameters",
    [
        {"patternProperties": {"^a": {"type": "string"}}},
        {"properties": {"a": {"type": "string"}}, "allOf": [{"properties": {}}]},
    ],
    ids=["a pattern", "an empty part"],
)
def test_an_arguments_type_is_found_wherever_it_is_given(both, tmp_path, parameters):
    use_family(both, "qwen3.5", tmp_path)
    assert arguments_in(both, in_xml("12"), [tool(parameters)]) == [{"a": "12"}]


def test_xmls_slips(both, tmp_path):
    use_family(both, "minicpm5", tmp_path)
    text = """<function name='f'> <param name="a">1 &lt; 2"""
    text += """<param name="b"> <![CDATA[&lt;</param>]]></param></function>"""
    tools = [tool({"properties": {"a": {}, "b": {}}})]
    assert arguments_in(both, text, tools) == [{"a": "1 < 2", "b": "&lt;</param>"}]


def test_python_literals(both, tmp_path):
    use_family(both, "llama 3.2", tmp_path)
    for text, value in LITERALS:
        assert repr(arguments_in(both, f"[f(a={text})]", [tool({})])) == repr([{"a": value}])
    for text in NOT_LITERALS:
        assert arguments_in(both, f"[f(a={text})]", [tool({})]) == []


KEYS = st.sampled_from("ab")
SCALARS = st.sampled_from([None, True, 0, 1, 1.0, 2.5, 2**62, 2**62 + 1, "", "a", "é1"])
VALUES = st.recursive(
    SCALARS, lambda each: st.lists(each, max_size=3) | st.dictionaries(KEYS, each), max_leaves=4
)


def keywords(schemas):
    some, named = st.lists(schemas, min_size=1, max_size=2), st.dictionaries(KEYS, schemas)
    kinds = {
        "type": st.sampled_from(["string", "integer", "number", "array", "object", ["boolean", "null"]]),
        "const": VALUES,
        "enum": st.lists(VALUES, min_size=1, max_size=3),
        "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf": st.sampled_from([1, 2, 2**62 + 1]),
        "minLength maxLength minItems maxItems minProperties maxProperties": st.integers(0, 2),
        "pattern": st.sampled_from(["^a$", "1", "^(?!a)"]),
        "uniqueItems": st.just(True),
        "required": st.lists(KEYS, unique=True),
        "$ref": st.just("#/$defs/level"),
        "not if then else items contains additionalProperties unevaluatedProperties propertyNames": schemas,
        "allOf anyOf oneOf prefixItems": some,
        "properties patternProperties dependentSchemas": named,
    }
    pairs = [st.tuples(st.just(name), values) for names, values in kinds.items() for name in names.split()]
    return st.lists(st.one_of(pairs), min_size=1, max_size=3).map(dict)


def test_a_call_is_returned_just_if_jsonschema_finds_it_valid(both, tmp_path):
    use_family(both, "llama 3", tmp_path)

    @settings(max_examples=150)
    @given(
        st.recursive(keywords(st.booleans()), keywords, max_leaves=3),
        st.lists(VALUES, min_size=4, max_size=4),
    )
    def check(schema, values):
        validator = jsonschema.Draft202012Validator(taking(schema)["function"]["parameters"])
        valid = [{"a": value} for value in values if validator.is_valid({"a": value})]
        assert arguments_in(both, in_json(*values), [taking(schema)]) == valid

    check()


@pytest.mark.parametrize("name", EDGES)
def test_rarer_schemas_are_read_as_jsonschema_reads_them(both, tmp_path, name):
    use_family(both, "llama 3", tmp_path)
    schema, values = EDGES[name]
    validator = jsonschema.Draft202012Validator(taking(schema)["function"]["parameters"])
    valid = [{"a": value} for value in values if validator.is_valid({"a": value})]
    assert 0 < len(valid) < len(values)
    assert arguments_in(both, in_json(*values), [taking(schema)]) == valid


@pytest.mark.parametrize(
    ("schema", "fitting", "others"),
    [
        ({"pattern": r"^[\w-.]+$"}, ["a-b.c"], ["a b"]),  # as JavaScript reads it
        ({"multipleOf": 0.01}, [0.07, 19.99, 1234567890.12, 98765432109.87], [0.075]),
        ({}, [2**64 - 1, -(2**63), str(2**64), 1e30], [2**64, [-(2**63) - 1]]),
        ({}, [json.loads("[" * 90 + "]" * 90)], [json.loads("[" * 150 + "]" * 150)]),
    ],
    ids=["a hyphen in a class", "cents", "wide integers", "depth"],
)
def test_both_runners_draw_the_line_at_the_same_values(both, tmp_path, schema, fitting, others):
    use_family(both, "llama 3", tmp_path)
    assert arguments_in(both, in_json(*fitting, *others), [taking(schema)]) == [{"a": v} for v in fitting]
