"""What every command does so that long work neither looks dead nor crawls."""

import io
import os
import subprocess
import sys
import threading

import pytest

import qnn_llama
from qnn_llama.cli import main, output
from qnn_llama.runner.engines.pytorch import PyTorchBackend


class Screen(io.StringIO):
    def __init__(self, terminal):
        super().__init__()
        self.isatty, self._written = lambda: terminal, threading.Condition()

    def write(self, text):
        with self._written:
            self._written.notify_all()
            return super().write(text)

    def wait_for(self, words, times=2):
        """Stands for a step that outlasts several silences."""
        with self._written:
            wanted = self.getvalue().count(words) + times
            assert self._written.wait_for(lambda: self.getvalue().count(words) >= wanted, 10), self.getvalue()


def watch(monkeypatch, terminal=False):
    monkeypatch.setattr(output, "_LONGEST_SILENCE", 0.01, raising=False)
    monkeypatch.setattr(sys, "stderr", screen := Screen(terminal))
    return screen


@pytest.mark.parametrize("terminal", [False, True])
def test_a_long_step_and_the_time_between_stages_show_life(monkeypatch, terminal):
    screen = watch(monkeypatch, terminal)
    with output.showing_progress() as progress:
        advance = progress.stage("Compiling", 1)
        if not terminal:  # there the bar's clock runs
            screen.wait_for("Compiling: 0 of 1")
        advance()
        screen.wait_for("Still working")
    assert "progress" not in [thread.name for thread in threading.enumerate()]


def test_run_shows_life_while_it_loads_and_prefills(checkpoint, monkeypatch):
    screen = watch(monkeypatch)

    def slowed(function):
        return lambda *arguments, **options: screen.wait_for("Still") or function(*arguments, **options)

    monkeypatch.setattr(qnn_llama, "load", slowed(qnn_llama.load))
    monkeypatch.setattr(PyTorchBackend, "run", slowed(PyTorchBackend.run))
    with pytest.raises(SystemExit, match="0"):
        main(["run", str(checkpoint), "Hi", "--engine=float", "--max-new-tokens=1"])


def test_pytorchs_threads_dont_spin_in_any_command():
    environment = {k: v for k, v in os.environ.items() if "OMP_" not in k} | {"OMP_DISPLAY_ENV": "verbose"}
    code = "import qnn_llama.cli, torch"
    shown = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert "GOMP_SPINCOUNT = '0'" in shown.stderr
