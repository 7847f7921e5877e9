import json
import sys
from contextlib import closing

import numpy as np
import pytest
from qai_hub.client import Job

from qnn_llama.bundle import Bundle
from qnn_llama.cli import main
from qnn_llama.htp.emulator import Emulator
from qnn_llama.htp.twin import emulator_twin
from support.aihub_server import TOKEN, Hub, device

GRAPHS = 9  # three widths in two contexts, and three heads


@pytest.fixture(scope="module")
def emulator(bundle):
    with closing(Emulator(emulator_twin(Bundle(bundle)).folder)) as started:
        yield started


@pytest.fixture(autouse=True)
def hub(bundle, emulator, tmp_path, monkeypatch):
    """For every test, so that none can find a developer's own account."""
    with closing(Hub(Bundle(bundle), emulator.execute)) as server:
        settings = f"[api]\napi_token = {TOKEN}\napi_url = {server.url}\nweb_url = {server.url}\n"
        (tmp_path / "client.ini").write_text(settings)
        monkeypatch.setenv("QAIHUB_CLIENT_INI", str(tmp_path / "client.ini"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("qai_hub.util.session.BACKOFF_FACTOR", 0)
        monkeypatch.setattr(Job, "_polling_interval", 2**-10)
        yield server


@pytest.fixture
def command(bundle, capsys):
    def command(name, *arguments, flag=("--aihub",)):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([name, str(bundle), *flag, *arguments])
        return exit.value.code, *capsys.readouterr()

    return command


def refusal(command, name="bench", *arguments):
    code, out, err = command(name, *arguments)
    assert (code, out) == (1, "")
    return err


def test_a_step_takes_as_long_as_its_layers_and_its_head(hub, command):
    times = {"decode_w1_c64": 9000, "verify_w16_c256": 12_000, "prefill_w32_c256": 31_000, "head_w16": 4000}
    hub.microseconds = lambda stage, graph: times.get(graph.removeprefix(f"{stage}_"), 1000)
    hub.polls_to_finish = 2
    code, out, _ = command("bench", "--json")
    result = json.loads(out)
    assert (code, result["engine"], result["device"], result["qairt_version"]) == (0, "aihub", "S24", "2.51")
    assert len(result["graphs"]) == GRAPHS
    rates = {step["name"]: step["tokens_per_second"] for step in result["steps"]}
    assert rates["decode_w1_c64"] == pytest.approx(100)
    assert rates["verify_w16_c256"] == rates["prefill_w32_c256"] == pytest.approx(1000)
    assert "10.00 ms, 100.0 tokens/s" in command("bench")[1]


@pytest.mark.parametrize("dequantizes", [True, False])
def test_every_output_of_every_graph_agrees_with_sim(hub, command, bundle, dequantizes):
    hub.dequantizes = dequantizes
    code, out, _ = command("verify", "--json")
    result = json.loads(out)
    assert (code, result["passed"], result["first_failure"]) == (0, True, None)
    binaries = Bundle(bundle).manifest.binaries
    ports = [(graph.name, port.name) for b in binaries for graph in b.graphs for port in graph.outputs]
    assert sorted((each["graph"], each["output"]) for each in result["outputs"]) == sorted(ports)
    assert 0 < max(each["error"] for each in result["outputs"]) < 0.01


@pytest.mark.parametrize("factor", [1.1, np.nan])
def test_a_wrong_output_fails_and_is_named(hub, command, factor):
    def tamper(graph, outputs):
        if graph == "layers_0_2_decode_w1_c256":
            outputs["v_cache_out_1"] *= factor
        return outputs

    hub.tamper = tamper
    code, out, _ = command("verify")
    assert code == 1
    assert (out.count("failed:"), out.count("passed:")) == (1, GRAPHS - 1)
    assert "First divergence: layers_0_2/layers_0_2_decode_w1_c256, v_cache_out_1" in out


def test_a_missing_output_is_an_error(hub, command):
    hub.tamper = lambda graph, outputs: {name: outputs[name] for name in outputs if name != "hidden_out"}
    assert "returned no hidden_out" in refusal(command, "verify")


def test_a_rerun_sends_nothing_and_leaves_the_bundle_alone(hub, command, bundle):
    before = sorted(bundle.rglob("*"))
    first = [command(name, "--json")[:2] for name in ("bench", "verify")]
    assert (len(hub.models), len(hub.jobs)) == (2, 2 * GRAPHS)
    hub.requests.clear()
    assert [command(name, "--json")[:2] for name in ("bench", "verify")] == first
    assert {method for method, _ in hub.requests} == {"GET"}
    assert sorted(bundle.rglob("*")) == before


def test_an_interrupted_wait_resumes(hub, command, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    hub.polls_to_finish = 3
    with monkeypatch.context() as patch:
        patch.setattr(Job, "wait", interrupt)
        assert command("bench")[0] != 0
    assert command("bench")[0] == 0
    assert (len(hub.models), len(hub.jobs)) == (2, GRAPHS)


def test_a_failed_job_is_explained_and_alone_is_repeated(hub, command):
    hub.failures = {"layers_0_2_prefill_w32_c256": "Failed to map weights: err 1002"}
    message = refusal(command)
    assert all(
        part in message for part in ("prefill_w32_c256", "err 1002", "--cache-bits 8", f"{hub.url}/jobs/")
    )
    hub.failures = {}
    assert command("bench")[0] == 0
    assert (len(hub.models), len(hub.jobs)) == (2, GRAPHS + 1)


def test_a_profile_without_a_time_is_an_error(hub, command):
    hub.microseconds = lambda stage, graph: 0
    assert "gave no time" in refusal(command)
    hub.microseconds = lambda stage, graph: 5
    assert command("bench")[0] == 0


def test_a_limit_on_running_jobs_is_waited_out(hub, command):
    hub.running_limit, hub.polls_to_finish = 4, 3
    code, _, err = command("bench")
    assert (code, len(hub.jobs)) == (0, GRAPHS)
    assert "Waiting for an earlier job" in err


def test_a_lasting_rate_limit_is_explained_and_resumed(hub, command):
    hub.total_limit = 3
    assert "rate limit was reached. Wait a few minutes" in refusal(command)
    hub.total_limit = GRAPHS
    assert command("bench")[0] == 0
    assert len(hub.models) == 2


@pytest.mark.parametrize(("status", "expected"), [(429, "rate limit"), (503, "unavailable"), (401, "token")])
def test_a_service_that_refuses_everything_is_explained(hub, command, status, expected):
    hub.status_for_all = status
    assert expected in refusal(command)


def test_what_was_deleted_on_the_hub_is_sent_again(hub, command):
    command("bench")
    hub.models.clear()
    hub.jobs.clear()
    assert command("bench")[0] == 0
    assert (len(hub.models), len(hub.jobs)) == (2, GRAPHS)


def test_outputs_that_have_expired_are_computed_again(hub, command):
    command("verify")
    list(hub.datasets.values())[-1].expiration_time.seconds = 1_000_000
    assert command("verify")[0] == 0
    assert len(hub.jobs) == GRAPHS + 1


def test_the_nearest_qairt_is_chosen_and_too_old_a_one_refused(hub, command):
    hub.versions = ["2.9", "2.50"]
    assert all(part in refusal(command) for part in ("2.51", "too old", "2.9, 2.50"))
    assert not hub.models
    hub.versions = ["2.100", "2.9", "2.60"]
    assert "QAIRT 2.60" in command("bench")[1]


def test_a_chip_that_isnt_hosted_is_refused_with_those_that_are(hub, command):
    hub.devices = [*hub.devices[:2], device("S25", "sm8750-ac")]
    assert all(part in refusal(command) for part in ("no device with SM8650", "SM8550, SM8750"))
    assert not hub.models


@pytest.mark.parametrize("name", ["bench", "verify"])
@pytest.mark.parametrize("settings", [None, "[api]\n", "api_token = no section"])
def test_a_missing_token_is_explained(hub, command, tmp_path, name, settings):
    (tmp_path / "client.ini").unlink()
    if settings:
        (tmp_path / "client.ini").write_text(settings)
    assert "qai-hub configure --api_token" in refusal(command, name)
    assert not hub.requests


def test_a_missing_extra_is_explained(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "qai_hub", None)
    assert "qnn-llama[aihub]" in refusal(command)


def test_nothing_is_sent_without_the_flag_or_with_another_engine(hub, command):
    assert command("bench", "--max-new-tokens", "2", flag=())[0] == 0
    assert "Leave out --engine" in refusal(command, "verify", "--engine", "sim")
    assert not hub.requests
