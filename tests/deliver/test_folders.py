import multiprocessing
import os
import signal
import threading
import time

import numpy as np
import onnx
import pytest
from command import call, endless, refusal, reported, small, start
from storage_models import listing, save

from optimize_model import InputError, optimize
from optimize_model.deliver import manifest


def files(folder):
    return sorted(
        path.relative_to(folder).as_posix()
        for path in folder.rglob("*")
        if not path.is_dir() and path.name != manifest.NAME
    )


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def staged(folder):
    return [name for name in listing(folder) if (folder / name / "model.onnx").exists()]


@pytest.fixture
def export(tmp_path):
    folder = tmp_path / "export [é]"
    (folder / "unet").mkdir(parents=True)
    onnx.save(small(), folder / "unet" / "model.onnx", save_as_external_data=True, location="weights.pb")
    (folder / "unet" / "config.json").write_text("{}")
    return folder


def test_a_bad_file_does_not_stop_the_rest(tmp_path, export):
    (export / "bad.onnx").write_bytes(b"PK\x03\x04")
    (export / "bad.onnx_data").write_bytes(b"new weights")
    (export / ".git").mkdir()
    (export / ".git" / "HEAD").write_text("")
    (output := tmp_path / "out").mkdir()
    (output / "bad.onnx_data").write_bytes(b"old weights")
    report = reported(output, export, output, "--jobs", 2)
    assert [(entry["exit_status"], entry["written"]) for entry in report["models"]] == [(1, False), (0, True)]
    assert report["exit_status"] == 1 and (output / "bad.onnx_data").read_bytes() == b"old weights"
    assert files(output) == ["bad.onnx_data", "report.json", "unet/config.json", "unet/model.onnx"]
    assert len(onnx.load(output / "unet" / "model.onnx").graph.node) == 2


def test_the_hugging_face_cache_is_copied_as_files(tmp_path, export):
    blobs, snapshot = (tmp_path / "models--a--b" / name for name in ("blobs", "snapshots/123"))
    snapshot.mkdir(parents=True)
    (export / "unet").rename(blobs)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    (snapshot / "circle").symlink_to(snapshot)
    outcome = call(snapshot, output := tmp_path / "new" / "out", "--external-data")
    assert "1 of 1 models optimized" in outcome.stdout and outcome.exit_code == 0
    assert files(output) == ["config.json", "model.onnx", "model.onnx_data"]
    assert not any(path.is_symlink() for path in output.iterdir())


def test_the_output_may_be_the_folder_or_lie_in_it(export):
    (export / "fast").mkdir()
    (export / "fast" / "stale.onnx").write_bytes(b"")
    assert call(export, export / "fast").exit_code == 0
    assert files(export / "fast") == ["stale.onnx", "unet/config.json", "unet/model.onnx"]
    assert call(export / "unet", export / "unet").exit_code == 0
    assert len(onnx.load(export / "unet" / "model.onnx").graph.node) == 2


def test_a_file_that_cannot_be_copied_shows_in_the_status(tmp_path, export):
    (export / "tokenizer.json").symlink_to("gone")
    assert "tokenizer.json" in refusal(call(export, tmp_path / "out"), 1)
    assert files(tmp_path / "out") == ["unet/config.json", "unet/model.onnx"]


def test_calls_that_create_nothing(tmp_path, export):
    output = tmp_path / "out"
    assert call(export, output, "--dry-run").exit_code == 0
    assert "unknown model type" in refusal(call(export, output, "--type", "brt"), 2)
    assert "cannot write" in refusal(call(export, export / "unet" / "config.json"), 1)
    save(small(), export / "second.onnx")
    assert "suits one model" in refusal(call(export, output, "--sample-inputs", "own.npz"), 2)
    (tmp_path / "empty").mkdir()
    assert "no .onnx file" in refusal(call(tmp_path / "empty", output), 1)
    assert not output.exists()


def test_a_process_that_dies_costs_its_model_only(tmp_path, export):
    save(endless(), export / "a.onnx")

    def kill_the_first():
        wait_until(multiprocessing.active_children)
        # They are listed in no order, and with the wrong one killed, the endless one would hang the test.
        min(multiprocessing.active_children(), key=lambda child: int(child.name.rpartition("-")[2])).kill()

    threading.Thread(target=kill_the_first).start()
    assert "a.onnx: its process ended" in refusal(call(export, tmp_path / "out", "-j", 2), 1)
    assert files(tmp_path / "out") == ["unet/config.json", "unet/model.onnx"]


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
@pytest.mark.parametrize(
    ("name", "whole_folder"), [("SIGTERM", False), ("SIGINT", False), ("SIGINT", True), ("SIGKILL", True)]
)
def test_a_signal_leaves_the_old_output_and_nothing_else(tmp_path, name, whole_folder):
    folders = tmp_path / "in", tmp_path / "out"
    for folder in folders:
        folder.mkdir()
    paths = save(endless(), folders[0] / "m.onnx"), save(small(), folders[1] / "m.onnx")
    save(endless(), folders[0] / "n.onnx")
    number = getattr(signal, name)
    # A shell starts its background jobs with Ctrl-C ignored, and they pass that on.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start(*(folders if whole_folder else paths), "-j", 2, start_new_session=True)
    signal.signal(signal.SIGINT, handler)
    wait_until(lambda: staged(folders[1]))
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    errors = process.communicate(timeout=120)[1]  # returns once the workers have ended too
    assert (process.returncode, errors) == (
        (-number, "") if name == "SIGKILL" else (128 + number, "error: interrupted\n")
    )
    assert listing(folders[1]) == ["m.onnx"] and onnx.load(paths[1]) == small()


def test_attribute_files_and_earlier_outputs_are_no_models(tmp_path, export):
    (export / "unet" / "._model.onnx").write_bytes(b"\0\5\x16\7")
    optimize(export, export / "fast")
    report = reported(tmp_path, export, tmp_path / "out")
    assert files(tmp_path / "out") == ["unet/config.json", "unet/model.onnx"]
    assert [note["code"] for note in report["coded_notes"]] == ["earlier-output-skipped"]
    assert len(optimize(export / "fast", tmp_path / "again").models) == 1


@pytest.mark.parametrize(
    "names", [("encoder_model.onnx", "decoder_model.onnx", "config.json"), ("a/m.onnx", "b/m.onnx", "model_index.json")]
)
def test_graphs_that_belong_together_are_written_whole_or_not_at_all(tmp_path, export, names):
    sound, broken, settings = (export / "pair" / name for name in names)
    for path in (sound, broken):
        path.parent.mkdir(parents=True, exist_ok=True)
    save(small(), sound), broken.write_bytes(b"PK\3\4"), settings.write_text("{}")
    with pytest.raises(InputError, match="checkpoint"):
        optimize(export, tmp_path / "out")
    assert files(tmp_path / "out") == ["unet/config.json", "unet/model.onnx"]


def test_a_used_folder_loses_our_stale_files_and_keeps_the_users(tmp_path, export):
    source, output = export / "unet", tmp_path / "out"
    for name in ("chat_template.jinja", "edited.txt"):
        (source / name).write_text("old")
    optimize(source, output, external_data=True)
    for name in ("chat_template.jinja", "edited.txt"):
        (source / name).unlink()
    for name in ("edited.txt", "mine.txt"):
        (output / name).write_text("mine")
    optimize(source, output)
    assert files(output) == ["config.json", "edited.txt", "mine.txt", "model.onnx"]


def test_a_file_that_the_run_reads_is_not_stale(tmp_path, export):
    source, output = export / "unet", tmp_path / "out"
    np.savez(source / "own.npz", x=np.ones((1, 32), np.float32))
    optimize(source, output, verify=False)
    (source / "own.npz").unlink()
    optimize(source, output, sample_inputs=output / "own.npz")
    assert (output / "own.npz").exists()
