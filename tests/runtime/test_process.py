"""The runtime may hang, crash or run out of memory; the command goes on."""

import os
import platform
import re
import signal
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from command import small, start
from harness import feeds_for, model_of
from small_graphs import graph
from storage_models import listing, save

from optimize_model import optimize
from optimize_model.runtime import session as runtime
from optimize_model.runtime.process import OutOfMemory, Process, Refused, free_dropped_sessions, process
from optimize_model.runtime.session import Session
from optimize_model.storage import by_reference


def hanging():
    """ONNX's shape inference never finishes with two ellipses in one operand."""
    return model_of('g (float[2,3,3] a) => (float[2,3,3] y) { y = Einsum<equation = "...i...j,...jk->...ik">(a, a) }')


def test_a_load_that_hangs_is_stopped_by_the_time_limit(monkeypatch):
    monkeypatch.setattr(runtime, "LOAD_LIMIT_SECONDS", 1.0)
    verification = optimize(hanging()).verification
    assert verification.status == "unverified" and "loading took more than 1 s" in verification.reason


def test_a_load_that_hangs_is_stopped_by_sigterm(tmp_path):
    command = start(save(hanging(), tmp_path / "in.onnx"), tmp_path / "out.onnx")
    while command.poll() is None and not list(tmp_path.glob(".*/model.onnx")):
        time.sleep(0.05)
    time.sleep(0.5)
    command.terminate()
    assert command.communicate(timeout=20)[1] == "error: interrupted\n"
    assert (command.returncode, listing(tmp_path)) == (128 + signal.SIGTERM, ["in.onnx"])


@pytest.mark.parametrize(("number", "error"), [(signal.SIGSEGV, "crashed"), (signal.SIGKILL, "memory runs out")])
def test_a_crash_costs_one_run(number, error, monkeypatch):
    session, feeds, send = Session(small()), feeds_for(small(), {}), Process._send
    with monkeypatch.context() as patch, pytest.raises(Refused, match=error):
        patch.setattr(
            Process, "_send", lambda self, message: (os.kill(process()._child.pid, number), send(self, message))
        )
        session.run(feeds)
    assert session.run(feeds)["y"].shape == (3, 32)


def test_running_out_of_memory_is_no_difference(monkeypatch):
    run = Session.run

    def starved(session, feeds):
        if not isinstance(session._model, os.PathLike):
            return run(session, feeds)
        raise OutOfMemory("ONNX Runtime ran out of memory")

    monkeypatch.setattr(Session, "run", starved)
    result = optimize(small())
    assert result.verification.status == "unverified" and "ran out of memory" in result.verification.reason


def test_a_failed_allocation_is_told_from_other_errors():
    model = model_of("g (int64[1] n) => (float[?] y) { y = ConstantOfShape(n) }")
    with pytest.raises(OutOfMemory):
        Session(model).run({"n": feeds_for(model, {})["n"] * 0 + 2**50})


def test_a_large_file_is_loaded_by_reference_also_through_links(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "MAPPED_FROM_BYTES", 0)
    onnx.save(model := small(), blob := tmp_path / "blob")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "copy").hardlink_to(blob)
    (link := tmp_path / "snapshot/model.onnx").symlink_to(blob)
    feeds = {"x": np.ones((2, 32), np.float32)}
    assert len(by_reference(blob)) < blob.stat().st_size / 4
    np.testing.assert_array_equal(Session(link).run(feeds)["y"], Session(model).run(feeds)["y"])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators keep other things")
def test_a_dropped_models_memory_goes_back_to_the_system(tmp_path):
    def megabytes():
        return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process()._child.pid}/status").read_text())[1]) / 1024

    steps = " ".join(f"x{at + 1} = MatMul(x{at}, W{500 + at}x{501 + at});" for at in range(100))
    onnx.save(graph("float[B,500] x0", f"{steps} y = Neg(x100)"), path := tmp_path / "model.onnx")
    process().stop()
    later = [Session(small_path := save(small(), tmp_path / "small.onnx"))]
    before, large = megabytes(), Session(path)
    later.append(Session(small_path))  # It pins the top of the heap.
    assert megabytes() > before + 100
    del large
    free_dropped_sessions()
    assert megabytes() < before + 30
