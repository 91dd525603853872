import os
import shutil
import subprocess
import sys
import weakref

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from storage_models import listing, parse, results, save, weighted

from optimize_model.errors import OutputError
from optimize_model.storage import check_writable, limits, load_model, side_files, stage, stored_size, write_atomically

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links, permissions and pipes")
layouts = pytest.mark.parametrize("external", [False, True])


def write(model, path, external=False):
    with stage(model, path, external_data=external) as staged:
        staged.commit()
    return path


@layouts
@pytest.mark.parametrize("name", ["m.onnx", "my modèle [v2] 模型.onnx", "m.json"])
def test_the_output_is_complete_before_it_is_named(tmp_path, name, external):
    source = tmp_path / "in [1] é"
    source.mkdir()
    model, destination = load_model(save(weighted(), source / "in.onnx", not external)), tmp_path / name
    with stage(model, destination, external_data=external) as staged:
        assert not destination.exists()
        onnx.checker.check_model(staged.path, full_check=True)
        assert results(staged.path) == results(staged.to_proto()) == results(weighted())
        staged.commit()
    assert results(ir.to_proto(model)) == results(weighted())
    shutil.rmtree(source)
    assert listing(tmp_path) == [name, f"{name}_data"][: 1 + external]
    assert staged.size == stored_size(destination)
    assert results(destination) == results(weighted())


@layouts
def test_without_commit_nothing_remains(tmp_path, external):
    for destination in (tmp_path / "m.onnx", None):
        with stage(load_model(weighted()), destination, external_data=external) as staged:
            assert staged.path.exists()
        assert not staged.path.parent.exists()
    assert listing(tmp_path) == []


@layouts
def test_the_same_model_gives_the_same_bytes(tmp_path, external):
    path, versions = tmp_path / "m.onnx", []
    for source in (weighted(), weighted(), path):
        write(load_model(source), path, external)
        versions.append({file.name: file.read_bytes() for file in tmp_path.iterdir()})
    assert versions[0] == versions[1] == versions[2]


def test_a_single_file_is_what_protobuf_would_write(tmp_path):
    model = load_model(weighted())
    tensor = model.graph.initializers["w"].const_value
    tensor.doc_string, tensor.metadata_props["key"] = "about", "value"
    assert write(model, tmp_path / "m.onnx").read_bytes() == ir.to_proto(model).SerializeToString()


@layouts
@pytest.mark.parametrize("was_external", [False, True])
def test_the_output_may_be_the_input(tmp_path, was_external, external):
    path = save(weighted(), tmp_path / "m.onnx", was_external)
    write(load_model(path), path, external)
    assert results(path) == results(weighted())
    assert listing(tmp_path) == ["m.onnx", "m.onnx_data"][: 1 + external]


@layouts
def test_weights_that_another_graph_uses_are_left_alone(tmp_path, external):
    path = save(weighted(0), tmp_path / "m.onnx", external=True)
    shutil.copy(path, tmp_path / "backup.onnx")
    write(load_model(weighted(1)), path, external)
    assert results(tmp_path / "backup.onnx") == results(weighted(0))
    assert results(path) == results(weighted(1))


def test_a_renamed_input_keeps_its_weights(tmp_path):
    source = save(weighted(), tmp_path / "m.onnx", external=True).rename(tmp_path / "m.old")
    assert side_files(write(load_model(source), tmp_path / "m.onnx", True)) == [tmp_path / "m.onnx_data_1"]


@posix_only
@layouts
@pytest.mark.parametrize("shared_blobs", [False, True])
def test_the_hugging_face_cache_is_read_and_its_blobs_are_kept(tmp_path, shared_blobs, external):
    repository = tmp_path / "models--some--name"
    folder = repository / "snapshots" / "revision" / "onnx"
    folder.mkdir(parents=True)
    path, blobs = save(weighted(), folder / "model.onnx", external=True), {}
    for number, file in enumerate(sorted(folder.iterdir())):
        blob = tmp_path / "blobs" / str(number) / "hash" if shared_blobs else repository / "blobs" / str(number)
        blob.parent.mkdir(parents=True, exist_ok=True)
        blobs[blob] = file.rename(blob).read_bytes()
        file.symlink_to(os.path.relpath(blob, folder))
    write(load_model(path), path, external)
    assert results(path) == results(weighted())
    assert not any(file.is_symlink() for file in folder.iterdir())
    assert all(blob.read_bytes() == content for blob, content in blobs.items())


def with_weights(tensors):
    model = load_model(parse("g (float x) => (float y) { y = Neg(x) }"))
    for number, tensor in enumerate(tensors):
        model.graph.register_initializer(ir.Value(name=f"w{number}", const_value=tensor))
    return model


@layouts
def test_lazy_tensors_are_computed_once_and_not_kept(tmp_path, external):
    computed = []

    def compute():
        assert all(earlier() is None for earlier in computed)
        array = np.full(1000, len(computed), np.float32)
        computed.append(weakref.ref(array))
        return ir.Tensor(array)

    model = with_weights(ir.LazyTensor(compute, ir.DataType.FLOAT, ir.Shape([1000])) for _ in range(3))
    for _ in range(2):
        computed.clear()
        written = onnx.load(write(model, tmp_path / "m.onnx", external))
        assert [onnx.numpy_helper.to_array(tensor)[-1] for tensor in written.graph.initializer] == [0, 1, 2]
        assert len(computed) == 3


def test_a_lazy_tensor_of_the_wrong_size_writes_nothing(tmp_path):
    liar = ir.LazyTensor(lambda: ir.Tensor(np.zeros(999, np.float32)), ir.DataType.FLOAT, ir.Shape([1000]))
    with pytest.raises(ValueError, match="size"):
        write(with_weights([liar]), tmp_path / "m.onnx")
    assert listing(tmp_path) == []


def test_a_large_model_gets_a_side_file_with_aligned_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SINGLE_FILE_BYTES", 1 << 20)
    model = with_weights(ir.Tensor(np.ones(size, np.uint8)) for size in (1025, 1025, 1 << 20, 8))
    tensors = onnx.load(write(model, tmp_path / "m.onnx"), load_external_data=False).graph.initializer
    assert [int(tensor.external_data[1].value) for tensor in tensors[:3]] == [0, 1088, 65536]
    assert tensors[3].raw_data == bytes([1] * 8)


@posix_only
def test_files_get_the_usual_permissions(tmp_path):
    previous = os.umask(0o027)
    try:
        for _ in range(2):
            write(load_model(weighted()), tmp_path / "m.onnx", external=True)
        write_atomically(tmp_path / "report.json", b"{}")
    finally:
        os.umask(previous)
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o640] * 3


@posix_only
@pytest.mark.parametrize(
    "attempt", [check_writable, lambda path: write_atomically(path, b""), lambda path: write(with_weights([]), path)]
)
def test_unwritable_places(tmp_path, attempt):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    causes = {"folder": "is a directory", "no/m": "create the folder", "file/m": "Not a directory", "pipe": "regular"}
    for name, cause in {**causes, "n" * 300: "too long"}.items():
        with pytest.raises(OutputError, match=cause) as caught:
            attempt(tmp_path / name)
        assert str(caught.value).isprintable()
    assert listing(tmp_path) == ["file", "folder", "pipe"]


MEASURE_COPY = """
import pathlib, re, sys
import onnx_ir as ir
from optimize_model.storage import fingerprint, load_model, stage

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) >> 10

before, path = peak(), pathlib.Path(sys.argv[1])
for external in (True, False):
    model = load_model(path)
    for number, value in enumerate(model.graph.initializers.values()):
        old = value.const_value
        fingerprint(old)
        if number % 2:
            value.const_value = ir.LazyTensor(lambda old=old: ir.Tensor(-old.numpy()), old.dtype, old.shape)
    path = path.with_name(f"{external}.onnx")
    with stage(model, path, external_data=external) as staged:
        staged.commit()
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_80_mib_of_weights_pass_through_in_a_fraction_of_that(tmp_path):
    weight = np.ones(1 << 19, np.float32)
    path = write(with_weights(ir.Tensor(weight) for _ in range(40)), tmp_path / "m.onnx")
    growth = subprocess.run([sys.executable, "-c", MEASURE_COPY, path], capture_output=True, check=True).stdout
    assert int(growth) < 30
    shutil.rmtree(tmp_path)
