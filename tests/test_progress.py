import errno
import signal
import subprocess
import sys
import time

from command import call, refusal, small
from storage_models import save

from optimize_model import progress
from optimize_model.cli.display import Display


def test_a_step_that_counts_gets_the_time_left(monkeypatch):
    clock, shown = iter([0, 0, 1, 10]), []
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
    report = progress.Progress(shown.append).step("calibrating")
    report("run 2 of 8")
    report("run 3 of 8")
    assert shown == ["calibrating", "calibrating: run 3 of 8, about 30 s left"]


def test_a_log_hears_of_a_step_that_says_nothing(monkeypatch, capsys):
    monkeypatch.setattr("optimize_model.cli.terminal._LOG_SECONDS", 0.01)
    with Display().progress() as show:
        show("verifying")
        deadline = time.monotonic() + 60
        while "progress: verifying" not in capsys.readouterr().err:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_ctrl_c_during_the_imports_is_one_line():
    hook = "sys.addaudithook(lambda event, what: event == 'import' and what[0] == 'click' and signal.raise_signal(2))"
    default = "signal.signal(2, signal.default_int_handler)"
    script = f"import signal, sys; {default}; {hook}; from optimize_model.__main__ import start; start()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (128 + signal.SIGINT, "error: interrupted\n")


def test_a_full_disk_is_named_with_the_output(tmp_path, monkeypatch):
    def fill(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("optimize_model.search.candidate.rewrite_model", fill)
    line = refusal(call(save(small(), tmp_path / "in.onnx"), tmp_path / "out.onnx"), 1)
    assert "out.onnx" in line and "free some space" in line and "Errno" not in line
