"""Stops a write at each of its file-system steps, and looks at what is left."""

import errno
import itertools
import os
import pathlib
import shutil

import onnx
import pytest
from storage_models import listing, save, weighted

from optimize_model.errors import OutputError
from optimize_model.storage import load_model, stage, write_atomically, writing

STEPS = [(os, name) for name in ("mkdir", "replace", "fsync", "unlink", "rmdir")]
STEPS += [(pathlib.Path, "open"), (shutil, "copyfile"), (writing, "stream")]
KILLED, FAILED, SURVIVED, UNDISTURBED = range(10, 14)


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def control_c():
    raise KeyboardInterrupt


def kill():
    os._exit(KILLED)


def disturb(action, fault, step):
    """Runs `action` with a fault before one step. Ctrl-C and a kill can also come just after it."""
    counter = itertools.count()

    def hooked(original):
        def call(*arguments, **keywords):
            # A full disk does not stop reading.
            if fault is full_disk and arguments[1:] == ("rb",):
                return original(*arguments, **keywords)
            if next(counter) == step:
                fault()
            result = original(*arguments, **keywords)
            if fault is not full_disk and original.__name__ in ("replace", "copyfile") and next(counter) == step:
                fault()
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in STEPS:
            patch.setattr(owner, name, hooked(getattr(owner, name)))
        try:
            action()
        except (OutputError, KeyboardInterrupt):
            return FAILED
    return SURVIVED if next(counter) > step else UNDISTURBED


def outcome(action, fault, step):
    if fault is not kill:
        return disturb(action, fault, step)
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    if (child := os.fork()) == 0:
        status = 1
        try:
            status = disturb(action, fault, step)
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def contents(model):
    """A number that is stored in the graph, and a weight that may be in the side file."""
    weight, bias = (onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer)
    return bias.item(), weight.tobytes()


pytestmark = [
    pytest.mark.parametrize("fault", [full_disk, control_c, kill]),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("before", ["nothing", "single", "external"])
def test_the_old_model_or_the_new_one_is_left(tmp_path, before, external, fault):
    model, seen = load_model(weighted(1)), set()
    old, new = None if before == "nothing" else contents(weighted(0)), contents(weighted(1))
    for step in itertools.count():
        path = tmp_path / str(step) / "m.onnx"
        path.parent.mkdir()
        if old:
            save(weighted(0), path, before == "external")
        files = listing(path.parent)

        def action(path=path):
            with stage(model, path, external_data=external) as staged:
                staged.commit()

        status = outcome(action, fault, step)
        left = contents(onnx.load(path)) if path.exists() else None
        seen.add(left)
        assert status in (KILLED, FAILED, SURVIVED, UNDISTURBED) and left in (old, new)
        if status == UNDISTURBED:
            break
        if fault is full_disk:
            assert left == (old if status == FAILED else new)
        if status == FAILED and left == old:
            assert listing(path.parent) == files
        action()
        assert contents(onnx.load(path)) == new
    assert seen == {old, new} and step > 5
    assert listing(path.parent) == ["m.onnx", "m.onnx_data"][: 1 + external]


def test_a_report_is_whole(tmp_path, fault):
    path, seen = tmp_path / "report.json", set()
    for step in itertools.count():
        path.write_bytes(b"old")
        status = outcome(lambda: write_atomically(path, b"new"), fault, step)
        seen.add(path.read_bytes())
        if status == UNDISTURBED:
            break
    assert seen == {b"old", b"new"}
