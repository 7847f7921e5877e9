import json
import shlex
import subprocess
import sys
from html.parser import HTMLParser
from importlib.metadata import version

import pytest

import qnn_llama
from qnn_llama.cli import main
from support import tiny


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run


def test_importing_and_help_load_no_torch():
    script = "import sys, qnn_llama.cli as c\ntry: c.main(['export', '--help'])"
    script += "\nfinally: assert 'torch' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0 and "--soc" in result.stdout


def test_the_version_is_the_packages_and_dir_lists_the_functions(command):
    assert command("--version")[:2] == (0, f"qnn-llama {version('qnn-llama')}\n")
    assert {"export", "load", "evaluate", "verify"} < set(dir(qnn_llama))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export", "--soc", "SM865"], "SM8650"),
        (["export", "--soc", "SM8650", "--context", "1k"], "256,1024"),
        (["show", "nowhere"], "qnn-llama export"),
        (["eval", "nowhere", "--engine", "gpu"], "sim"),
    ],
)
def test_a_mistake_is_one_line_on_stderr(command, arguments, message):
    code, out, err = command(*arguments)
    assert (code, out) == (1, "")
    assert message in err and len(err.splitlines()) == 1


@pytest.mark.htp
def test_export_ends_with_size_quality_and_a_command_that_works(command, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, out, err = command("export", checkpoint, "--soc", "8 gen 3", "--context", "128", "-o", "my bundle")
    assert code == 0 and "Quantizing" in err and "RUINED" not in err
    assert "MB of binaries" in out and "KL 0.000" in out
    words = shlex.split(out.splitlines()[-1])
    code, out, _ = command(*words[words.index("qnn-llama") + 1 :], "--json", "--max-new-tokens", "3")
    assert code == 0 and json.loads(out)["engine"] == "sim"


@pytest.mark.htp
def test_a_ruined_model_is_announced_and_fails_verify(command, tmp_path):
    model = tiny.tiny_model()
    model.lm_head.weight.data *= 30  # the slightest error now changes its mind
    source = tiny.save_checkpoint(tmp_path / "model", model)
    code, _, err = command(
        "export", source, "--soc", "SM8650", "--ptq", "16a4w", "--context", "32", "-o", tmp_path / "b"
    )
    assert code == 1 and "RUINED" in err
    code, out, _ = command("verify", tmp_path / "b", "--json")
    assert code == 1 and json.loads(out)["first_failure"]["stage"] == "sim"


def test_show_sums_each_steps_traffic_over_its_binaries(command, bundle):
    facts = json.loads(command("show", bundle, "--json")[1])
    assert (facts["soc"], facts["ptq"], facts["qairt_version"][:4]) == ("SM8650", "16a8w", "2.51")
    assert facts["context_binary_bytes"] == sum(path.stat().st_size for path in bundle.glob("binaries/*.bin"))
    assert facts["export_seconds"] > 0 and facts["compiler_seconds"] > 0
    assert {(g["width"], g["context"]) for g in facts["graphs"]} == {
        (w, c) for w in (1, 16, 32) for c in (64, 256)
    }
    for graph in facts["graphs"]:
        assert (
            graph["ddr_read_bytes"] > graph["floor_bytes"]
            and graph["ddr_write_bytes"] > graph["spill_bytes"] == 0
        )
    assert "prefill_w32_c256" in command("show", bundle)[1]


@pytest.mark.htp
def test_eval_and_verify_name_their_engine(command, bundle):
    scores = json.loads(command("eval", bundle, "--json", "--windows", "1")[1])
    assert scores["engine"] == "sim" and 0 < scores["kl"] < 0.002
    code, out, _ = command("verify", bundle)
    assert code == 0 and "without weight sharing" in out


@pytest.mark.parametrize("engine", ["sim", pytest.param("htp", marks=pytest.mark.htp)])
def test_bench_without_a_phone_gives_traffic_and_a_bound_but_no_timings(command, bundle, engine):
    options = ("bench", bundle, "--engine", engine, "--max-new-tokens", "5", "--no-speculate")
    result = json.loads(command(*options, "--json")[1])
    decode = [g for g in json.loads(command("show", bundle, "--json")[1])["graphs"] if g["width"] == 1]
    smaller, larger = (graph["ddr_read_bytes"] + graph["ddr_write_bytes"] for graph in decode)
    assert result["device"] is None
    assert smaller <= result["bytes_per_token"] <= larger * result["decode_calls"] / result["decoded_tokens"]
    assert result["tokens_per_second_bound"] == pytest.approx(60e9 / result["bytes_per_token"])
    assert "a bound, not a measurement" in command(*options)[1]


@pytest.mark.htp
def test_the_report_is_self_contained_and_keeps_names_as_text(command, reference, tmp_path):
    source, report = tiny.save_checkpoint(tmp_path / "<script>model", reference), tmp_path / "report.html"
    options = (
        "export",
        source,
        "--soc",
        "SM8650",
        "--context",
        "128",
        "-o",
        tmp_path / "b",
        "--report",
        report,
    )
    assert command(*options)[0] == 0
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(report.read_text())
    assert not [tag for tag, attributes in tags if tag == "script" or {"src", "href"} & attributes.keys()]
    assert sum(tag == "rect" for tag, _ in tags) == 4  # the embedding, two layers and the head
    assert "What is the capital of France?" in report.read_text()
    report.write_text("mine")
    assert command(*options)[0] == 1 and report.read_text() == "mine"
