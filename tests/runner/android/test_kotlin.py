"""The Kotlin library on a desktop JVM. Python is the reference of the cases in src/."""

import dataclasses
import gzip
import json
import os
import re
import shutil
import zipfile
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import qnn_llama
from qnn_llama.bundle import pack
from qnn_llama.bundle.chips import find_chip
from qnn_llama.bundle.manifest import file_records
from qnn_llama.progress import Progress
from qnn_llama.targets.native import aar, libraries
from qnn_llama.targets.native.kotlin import write_jar
from support import embedders, kotlin, seeing, vision
from support.adapters import save_lora
from support.native import need_programs, pack_for_app

CASES = [
    (path.stem, name)
    for path in sorted(kotlin.TESTS.glob("src/*Test.kt"))
    for name in re.findall(r"@Test fun `(.+)`", path.read_text())
]
ODD_TEXT = 'a\0b 😀 é\n"\\'
SAMPLED = {"max_new_tokens": 12, "temperature": 0.9, "seed": -5}


@pytest.fixture(scope="module", autouse=True)
def jvm():
    need_programs("java", "mvn", installer="apt-get install default-jdk-headless maven")


@pytest.fixture(scope="module")
def tiny_pack(cpu_bundle, tmp_path_factory):
    return pack_for_app(cpu_bundle, tmp_path_factory.mktemp("tiny") / "pack")


@pytest.fixture(scope="module")
def seeing_pack(tmp_path_factory):
    """With images, an adapter, tools and reasoning, and room for a schema in a prompt."""
    folder = tmp_path_factory.mktemp("seeing")
    model, _ = vision.save_seeing_model(source := folder / "model", "smolvlm")
    (source / "chat_template.jinja").write_text(seeing.TEMPLATE)
    save_lora(folder / "lora", model, source, strength=0.2, target_modules=r".*text_model.*\.v_proj")
    options = {"context": 768, "prefill": 16, "adapter": {"mine": folder / "lora"}}
    bundle = qnn_llama.export(source, soc="cpu", output=folder / "bundle", **options)
    return pack_for_app(bundle, folder / "pack")


@pytest.fixture(scope="module")
def python(tiny_pack):
    with qnn_llama.load(tiny_pack, "cpu") as model:
        yield model


def python_answers(model, folder):
    chat = model.session("Be brief.")
    replies = {"first": chat.chat(ODD_TEXT, **SAMPLED)}
    chat.save(folder / "python.session")
    count = chat.count_tokens([*chat.messages, {"role": "user", "content": "Again"}])
    replies["second"] = chat.chat("Again", **SAMPLED)
    (chat := model.session()).restore(folder / "python.session")
    replies["restored"] = chat.chat("Again", **SAMPLED)

    plain = model.session().chat("Hi", **SAMPLED)
    stop = next(character for character in plain.text[1:] if character.isascii())
    changes = {"top_k": 3, "top_p": 0.2, "min_p": 0.5, "repetition_penalty": 0.1, "stop": stop}
    changes |= {"frequency_penalty": -2, "presence_penalty": -1.9, "logit_bias": {70: 5}}
    changes |= {"choice": ["yes", "no"], "regex": "[0-9]{4}"}
    for name, value in changes.items():
        replies[name] = model.session().chat("Hi", **SAMPLED, **{name: value})
        assert replies[name].tokens != plain.tokens, f"Kotlin could drop {name} unseen"
    replies["greedy"] = model.session().chat("Hi", max_new_tokens=6)
    replies["logprobs"] = model.session().chat("Hi", logprobs=2, **SAMPLED)
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
    replies["continued"] = model.session().chat(begun, continue_final_message=True, **SAMPLED)
    replies["complete"] = model.session().complete("Once", **SAMPLED)
    turns = [{"role": role, "content": "x" * 90} for role in ("user", "assistant", "user")]
    replies["slid"] = model.session(overflow="slide").chat(turns, **SAMPLED)

    chat = model.session("Be brief.")
    docs = "".join(
        chat.chat(text, max_new_tokens=40).text for text in ("Why is the sky blue?", "And at sunset?")
    )
    others = {"stop_string": stop, "docs": docs, "odd_ids": model.tokenizer.encode(ODD_TEXT, special=False)}
    others["tokens of the second"] = count
    return {name: dataclasses.asdict(reply) for name, reply in replies.items()} | others


def seeing_answers(model, folder):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 70, 4), np.uint8)
    (folder / "photo.argb").write_bytes(np.roll(pixels, 1, axis=2).tobytes())
    chat = model.session()
    replies = {
        "photo": chat.chat("What?", images=[pixels], **SAMPLED),
        "photo again": chat.chat("So?", **SAMPLED),
    }
    for adapter in ("mine", None):
        replies[f"adapter {adapter}"] = model.session(adapter=adapter).chat("Hi", **SAMPLED)
    assert replies["adapter mine"].tokens != replies["adapter None"].tokens
    chat = model.session(template_args={"thinks": True})
    replies["reasoned"] = chat.chat("Hi", reasoning_budget=5, choice=["yes", "no"], temperature=0.9, seed=1)
    assert replies["reasoned"].reasoning

    chat, tools = model.session(), [{"type": "function", "function": {"name": "add"}}]
    (call,) = chat.chat("Hi", tools=tools, choice=['So {"name":"add","arguments":{"a":1}}']).tool_calls
    result = {"role": "tool", "content": "2", "tool_call_id": call["id"]}
    replies["after the tool"] = chat.chat([*chat.messages, result], tools=tools, **SAMPLED)
    return {name: dataclasses.asdict(reply) for name, reply in replies.items()}


def closed(properties, required):
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def typed_answers(model):
    """What Kotlin should make of TypedTest's Order and ToolsTest's Term."""
    properties = {
        "name": {"type": "string", "maxLength": 3, "description": "Who"},
        "size": {
            "anyOf": [
                {"type": "string", "enum": ["s", "LARGE"], "description": "LARGE: Big"},
                {"type": "null"},
            ]
        },
        "count": {"type": "integer"},
    }
    shown = json.dumps(closed(properties, ["name", "size"]), separators=(",", ":"))
    message = f"Hi\n\nAnswer in JSON that fits this schema: {shown}"
    properties["count"] |= {"minimum": -128, "maximum": 127}
    schema = closed(properties, ["name", "size"])
    typed = model.session().chat(message, json_schema=schema, **SAMPLED | {"max_new_tokens": 90})

    term = closed({"a": {"type": "integer", "minimum": 1, "maximum": 9}}, ["a"])
    tools = [
        {"type": "function", "function": {"name": "add", "description": "Adds one.", "parameters": term}}
    ]
    chat, options = model.session(), SAMPLED | {"max_new_tokens": 70, "tools": tools}
    count = chat.count_tokens("Hi", tools=tools)
    (call,) = chat.chat("Hi", tool_choice="add", **options).tool_calls
    output = str(json.loads(call["function"]["arguments"])["a"] + 1)
    looped = chat.chat([*chat.messages, {"role": "tool", "content": output}], **options)
    others = {"typed message": message, "tokens with tools": count, "tool's result": output}
    return {"typed": dataclasses.asdict(typed), "looped": dataclasses.asdict(looped)} | others


def embedding_answers(folder):
    answers = {"texts": embedders.TEXTS, "query": embedders.QUERY}
    for name in ("bert", "bert ranker"):
        embedders.MODELS[name](source := folder / f"{name} checkpoint")
        bundle = embedders.quick_export(source, soc="cpu", output=folder / f"{name} bundle")
        with qnn_llama.load(pack_for_app(bundle, folder / name)) as model:
            answers[name] = embedders.encoded(model).vectors.ravel().tolist()
    return answers


def rewrite(folder, manifest, **changes):
    """With the files that the folder has now."""
    for name in (pack.MANIFEST, pack.CHECKSUM):
        (folder / name).unlink()
    pack.write_pack_manifest(folder, dataclasses.replace(manifest, files=file_records(folder), **changes))


def write_releases(npu, cpu, folder):
    """Two versions of a pack for both chips. Merging the two saves compiling again."""
    ours, other = pack.Pack(npu).manifest, pack.Pack(cpu).manifest
    chips = ours.chips | {"cpu": dataclasses.replace(other.chips["cpu"], plan=pack.Pack(cpu).plan_for("cpu"))}
    both = dataclasses.replace(other, chips=chips, plan=ours.plan, binaries=ours.binaries + other.binaries)
    shutil.copytree(npu / "SM8650", shutil.copytree(cpu, first := folder / "first") / "SM8650")
    rewrite(first, both, name="first", emulator=True)
    tokenizer = shutil.copytree(first, update := folder / "update") / pack.TOKENIZER_FILE
    tokenizer.write_bytes(gzip.compress(gzip.decompress(tokenizer.read_bytes()), mtime=1))
    (update / "new folder").mkdir()
    (update / "new folder/a+b é.txt").write_bytes(bytes(range(256)) * 1000)
    rewrite(update, both, name="update", emulator=True, fingerprint="0" * 64)


def relabel(folder, socs):
    """Makes a pack say that its binaries are for these chips, which saves compiling for them."""
    manifest = pack.Pack(folder).manifest
    (own,) = manifest.chips
    for soc in socs:
        shutil.copytree(folder / own, folder / soc)
    shutil.rmtree(folder / own)

    def moved(item, soc, /, **changes):
        return dataclasses.replace(item, file=item.file.replace(own, soc), **changes)

    binaries = [
        moved(binary, soc, soc=soc, wrappers=tuple(moved(each, soc) for each in binary.wrappers))
        for soc in socs
        for binary in manifest.binaries
    ]
    chips = {soc: dataclasses.replace(manifest.chips[own], parts=find_chip(soc).parts) for soc in socs}
    rewrite(folder, manifest, binaries=tuple(binaries), chips=chips)


@pytest.fixture(scope="module")
def junit(runtime, emulator_pack, tiny_pack, seeing_pack, python, tmp_path_factory):
    """The folder in which one JVM ran all the cases, and what it printed."""
    folder = tmp_path_factory.mktemp("jvm")
    (folder / "scratch").mkdir()
    environment = kotlin.install_library(runtime, folder / "app", hexagons=(73, 75, 79))
    (index := folder / "scratch/cpu-app" / aar.ASSETS / "index.json").parent.mkdir(parents=True)
    cpu_only = aar.library_entries({libraries.RUNTIME: runtime / "lib" / libraries.RUNTIME})
    index.write_bytes(cpu_only[f"{aar.ASSETS}/index.json"])
    shutil.copytree(tiny_pack, folder / "pack")
    shutil.copytree(emulator_pack, folder / "scratch/npu")
    write_releases(emulator_pack, tiny_pack, folder / "releases")
    relabel(shutil.copytree(emulator_pack, folder / "two-chips"), ["SM8550", "SM8750"])
    shutil.copytree(seeing_pack, folder / "scratch/seeing")
    with qnn_llama.load(seeing_pack, "cpu") as model:
        answers = python_answers(python, folder) | seeing_answers(model, folder) | typed_answers(model)
    with qnn_llama.load(emulator_pack, "npu") as model:
        answers["on the NPU"] = dataclasses.asdict(model.session("Be brief.").chat(ODD_TEXT, **SAMPLED))
    (folder / "python.json").write_text(json.dumps(answers | embedding_answers(folder / "scratch")))
    options = ["-Xcheck:jni", f"-Djava.library.path={runtime / 'lib'}"]
    options.append(f"-Ddesktop.class.path={kotlin.desktop_class_path()}")
    environment |= {name: value for name, value in os.environ.items() if name == "QNN_LLAMA_TEST_KILLS"}
    classes = sorted({f"tests.{name}" for name, _ in CASES})
    return folder, kotlin.junit(classes, len(CASES), kotlin.class_path(), options, folder, environment)


@pytest.mark.parametrize(("group", "name"), CASES)
def test_kotlin(junit, group, name):
    kotlin.assert_passed(junit[1], group, name)


def test_the_jvm_finds_no_misuse_of_jni_and_ends_well(junit):
    _, done = junit
    assert "WARNING" not in done.stdout
    assert done.returncode == 0


def test_python_goes_on_from_a_session_that_kotlin_saved(junit, python):
    folder, _ = junit
    restored, expected = python.session(), python.session("Be brief.")
    restored.restore(folder / "kotlin 😀.session")
    for message in (ODD_TEXT, "Again"):
        expected.chat(message, **SAMPLED)
    assert restored.messages == expected.messages
    assert restored.chat("More", **SAMPLED).tokens == expected.chat("More", **SAMPLED).tokens


def test_the_sample_and_the_docs_compile_against_android():
    classes = Path(kotlin.class_path().split(":")[0])
    manifest = ElementTree.parse(kotlin.SAMPLE / "src/main/AndroidManifest.xml")
    activity = manifest.find("application/activity").get("{http://schemas.android.com/apk/res/android}name")
    assert (classes / f"qnn/llama/sample/{activity.lstrip('.')}.class").is_file()
    assert (classes / "docs/android/AndroidKt.class").is_file()


def test_the_repository_has_what_the_docs_and_the_sample_depend_on(tmp_path):
    (library := tmp_path / "libqnn_llama.so").write_bytes(b"ELF")
    archive = aar.write_repository(tmp_path / "maven", {library.name: library}, {}, Progress())
    for user in (kotlin.ROOT / "docs/android.md", kotlin.SAMPLE / "build.gradle.kts"):
        group, name, release = re.search(r'implementation\("(.+):(.+):(.+)"\)', user.read_text()).groups()
        assert archive == tmp_path.joinpath(
            "maven", *group.split("."), name, release, f"{name}-{release}.aar"
        )
        assert release == version("qnn-llama")
    with zipfile.ZipFile(archive) as opened:
        assert opened.read("jni/arm64-v8a/libqnn_llama.so") == b"ELF"
        assert {"AndroidManifest.xml", "R.txt", "proguard.txt"} < set(opened.namelist())
        assert "qnn/llama/Model.class" in zipfile.ZipFile(opened.open("classes.jar")).namelist()
    pom = ElementTree.parse(archive.with_suffix(".pom"))
    assert pom.findtext("{*}packaging") == "aar"
    needed = [name.text for name in pom.findall("*/*/{*}artifactId")]
    assert needed == ["kotlin-stdlib", "kotlinx-serialization-json-jvm", "kotlinx-coroutines-android"]


def test_the_desktop_jar_is_where_the_docs_say_and_brings_what_it_needs(tmp_path):
    jar = write_jar(tmp_path, Progress())
    name, release = jar.parent.parent.name, jar.parent.name
    assert f'"qnn.llama:{name}:{release}"' in (kotlin.ROOT / "docs/android.md").read_text()
    needed = {name.text for name in ElementTree.parse(jar.with_suffix(".pom")).findall("*/*/{*}artifactId")}
    assert needed == {
        "kotlin-stdlib",
        "kotlinx-serialization-json-jvm",
        "kotlinx-coroutines-core-jvm",
        "json",
    }
    with zipfile.ZipFile(jar) as opened:
        assert not [entry for entry in opened.namelist() if b"android/" in opened.read(entry)]
