import os
import random
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper
from storage_models import parse, results, run, save, weighted

from optimize_model.errors import InputError
from optimize_model.storage import fingerprint, limits, load_model, release, side_files, stage, stored_size
from optimize_model.storage.traversal import replace_tensors

needs_links = pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")


def refusal(source):
    with pytest.raises(InputError) as caught:
        load_model(source)
    message = str(caught.value)
    assert message.isprintable() and "; " in message
    return message


def tensors_of(model):
    found = []
    replace_tensors(model, lambda tensor: found.append(tensor) or tensor)
    return found


def holding(tensor):
    model = parse("g (float x) => (float y) { y = Neg(x) }")
    model.graph.initializer.append(tensor)
    return model


@pytest.mark.parametrize("external", [False, True])
def test_every_weight_is_a_read_only_view_of_its_file(tmp_path, external):
    model = load_model(save(weighted(), tmp_path / "m.onnx", external))
    weights = [tensor for tensor in tensors_of(model) if tensor.size > 1]
    assert len(weights) == 4
    for weight in weights:
        array, before = weight.numpy(), weight.tobytes()
        assert not array.flags.writeable and np.shares_memory(array, weight.numpy())
        release(weight)
        assert array.tobytes() == before
    assert results(ir.to_proto(model)) == results(weighted())


def test_a_given_proto_is_never_changed():
    proto = weighted()
    model = load_model(proto)
    model.graph.initializers["w"].name = "renamed"
    for tensor in tensors_of(model):
        tensor.name = "other"
        assert not tensor.numpy().flags.writeable
    with stage(model, None) as staged:
        assert results(staged.path) == results(proto)
    assert proto == weighted()


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("size", [0, 3, 8193])
@pytest.mark.parametrize("kind", ["BOOL", "INT4", "UINT8", "BFLOAT16", "FLOAT16", "INT64", "DOUBLE", "COMPLEX64"])
def test_element_types_survive_a_round_trip(tmp_path, kind, size, external):
    array = (np.arange(size) % 7).astype(ir.DataType[kind].numpy())
    model = load_model(holding(ir.to_proto(ir.Tensor(array, name="w"))))
    with stage(model, tmp_path / "m.onnx", external_data=external) as staged:
        staged.commit()
    (tensor,) = tensors_of(load_model(tmp_path / "m.onnx"))
    assert tensor.dtype == ir.DataType[kind] and tensor.numpy().tolist() == array.tolist()
    assert fingerprint(tensor) == fingerprint(ir.Tensor(array))


def test_fingerprint_tells_contents_shape_and_type_but_not_storage():
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    tensor = ir.Tensor(array)
    listed = ir.from_proto(helper.make_tensor("w", TensorProto.INT32, [2, 3], range(6)))
    lazy = ir.LazyTensor(lambda: tensor, tensor.dtype, tensor.shape)
    assert len({fingerprint(same) for same in (tensor, listed, lazy, ir.Tensor(np.asfortranarray(array)))}) == 1
    others = [ir.Tensor(other) for other in (array, array + 1, array.reshape(3, 2), array.view(np.float32))]
    others += [ir.StringTensor(words, shape=ir.Shape([2])) for words in ([b"ab", b"c"], [b"a", b"bc"])]
    assert len({fingerprint(other) for other in others}) == 6


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (b'{"model_type": "bert"}', "not an ONNX model"),
        (b"\x08\x07", "no graph"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (b"PK\x03\x04archive/data.pkl", "PyTorch checkpoint"),
        (b"\x80\x02\x8a\nl\xfc\x9cF", "PyTorch checkpoint"),
        (b'\x08\x01\0\0\0\0\0\0{"weight":', "safetensors"),
        (b"\x14\0\0\0ORTM", "ONNX Runtime's .ort format"),
        (weighted().SerializeToString()[:9000], "truncated"),
        (weighted().SerializeToString().replace(b"bias", b"bi\xffs"), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "file",
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    assert cause in refusal(tmp_path / "m.onnx").split("m.onnx")[1]


def test_paths_that_are_no_file(tmp_path):
    assert "no such file" in refusal(tmp_path / "line\nbreak.onnx")
    assert "a directory" in refusal(tmp_path)
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        assert "not a regular file" in refusal(tmp_path / "pipe")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "is missing"), (b"", "is empty"), (bytes(5000), "too short"), (b"version https://git-lfs...", "Git LFS")],
    ids=range(4),
)
def test_unusable_external_data(tmp_path, content, cause):
    path = save(weighted(), tmp_path / "m.onnx", external=True)
    (side,) = side_files(path)
    assert stored_size(path) == path.stat().st_size + 4 * 4096
    side.unlink() if content is None else side.write_bytes(content)
    assert cause in refusal(path)


def pointing_at(path, *locations):
    model = parse("g (float x) => (float y) { y = Neg(x) }")
    for number, location in enumerate(locations):
        tensor = model.graph.initializer.add(name=f"w{number}", data_type=TensorProto.UINT8, dims=[4])
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=location)
    path.write_bytes(model.SerializeToString())
    return path


@needs_links
def test_external_data_stays_in_the_models_folder(tmp_path):
    folder = tmp_path / "model"
    (folder / "sub").mkdir(parents=True)
    for file in (tmp_path / "outside", folder / "sub" / "inside"):
        file.write_bytes(b"1234")
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "up").symlink_to(tmp_path)
    for location in ("../outside", "sub/../../outside", str(tmp_path / "outside"), "link", "up/outside", "a\0b"):
        assert "is outside the model's folder" in refusal(pointing_at(folder / "m.onnx", location))
    (tensor,) = tensors_of(load_model(pointing_at(folder / "m.onnx", "./sub/inside")))
    assert tensor.tobytes() == b"1234"


def test_a_damaged_offset_is_not_read_as_zero(tmp_path):
    path = save(weighted(), tmp_path / "m.onnx", external=True)
    path.write_bytes(path.read_bytes().replace(b"offset", b"offsex"))
    assert "unknown key 'offsex'" in refusal(path)


def test_a_proto_cannot_reach_external_data(tmp_path):
    proto = onnx.load(save(weighted(), tmp_path / "m.onnx", external=True), load_external_data=False)
    assert "give the model's path" in refusal(proto)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_file_for_each_tensor_does_not_use_up_descriptors(tmp_path):
    for number in range(300):
        (tmp_path / str(number)).write_bytes(b"%04d" % number)
    before = len(os.listdir("/proc/self/fd"))
    tensors = tensors_of(load_model(pointing_at(tmp_path / "m.onnx", *map(str, range(300)))))
    assert [int(tensor.tobytes()) for tensor in tensors] == list(range(300))
    assert len(os.listdir("/proc/self/fd")) < before + 40
    (tmp_path / "299").write_bytes(b"other")
    with pytest.raises(InputError, match="changed while"):
        tensors[-1].numpy()


@pytest.mark.parametrize(
    "fields",
    [
        {"dims": [3], "raw_data": bytes(8)},
        {"dims": [2000], "raw_data": bytes(8004)},
        {"dims": [3], "float_data": [1, 2]},
        {"dims": [2], "int64_data": [1, 2]},
        {"dims": [1 << 40]},
        {"dims": [-1], "raw_data": bytes(8)},
        {"dims": [2], "data_type": TensorProto.STRING, "string_data": [b"a"]},
        {"dims": [9], "data_type": TensorProto.INT4, "raw_data": bytes(2)},
    ],
)
def test_bytes_must_match_the_shape(tmp_path, fields):
    model = holding(TensorProto(name="w", **{"data_type": TensorProto.FLOAT, **fields}))
    for source in (model, save(model, tmp_path / "m.onnx")):
        assert "tensor 'w'" in refusal(source)


def branching(body):
    other = "no () => (float e) { e = Neg(x) }"
    return f"If(c) <then_branch = yes () => (float t) {{ {body} }}, else_branch = {other}>"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Add(x, y) y = Neg(a)", "cycle"),
        ("y = Add(x, y)", "cycle"),
        (f"y = {branching('t = Neg(y)')}", "cycle"),
        ("y = Add(x, ghost)", "'ghost', which nothing defines"),
        (f"y = {branching('t = Neg(ghost)')}", "'ghost', which nothing defines"),
        ("a = Neg(x)", "graph output 'y'"),
        ("y = Neg(x) y = Abs(x)", "not a valid ONNX model"),
        ("y = Elu<alpha: float = @outer>(x)", "has no value"),
        ("y = ConstantOfShape<value = 1.0>(x)", "has the wrong type"),
        ("y = Add(x)", "has 1 inputs and 1 outputs"),
        ('y = Add("", x)', "lacks an input"),
    ],
)
def test_malformed_graphs(body, cause):
    assert cause in refusal(parse(f"g (float x, bool c) => (float y) {{ {body} }}"))


def test_sparse_weights_are_refused_and_not_dropped():
    model = weighted()
    model.graph.sparse_initializer.add()
    assert "sparse" in refusal(model)


def test_nodes_are_sorted_in_subgraphs_too():
    text = f"g (float x, bool c) => (float y) {{ y = {branching('t = Neg(u) u = Add(late, x)')} late = Abs(x) }}"
    model = load_model(parse(text))
    assert [node.op_type for node in model.graph.all_nodes()] == ["Abs", "If", "Add", "Neg", "Neg"]


def function(signature, body, domain="local", opset=18):
    return f'<domain: "{domain}", opset_import: ["" : {opset}, "local" : 1]> {signature} {{ {body} }}'


@pytest.mark.parametrize("condition", [True, False])
def test_inlining_keeps_the_results(condition):
    proto = parse(
        """g (float x, bool c) => (float y, float z) {
            t = local.leaky<slope = 0.25>(x)
            u, v = local.choose(t, c)
            y = local.leaky(u)
            z, w = local.choose(v, c)
        }"""
        + function("leaky <slope: float = 0.5> (x) => (t)", "t = LeakyRelu<alpha: float = @slope>(x)", opset=17)
        + function("choose (x, c) => (y, z)", f"y = {branching('t = local.leaky(x)')} z = Add(x, y)")
    )
    model = load_model(proto)
    assert not model.functions and all(node.domain == "" for node in model.graph.all_nodes())
    inlined = ir.to_proto(model)
    onnx.checker.check_model(inlined, full_check=True)
    assert run(inlined, x=np.array(-8, np.float32), c=np.array(condition)) == ([-0.5, -1.5] if condition else [2, 0])


def test_a_function_may_return_its_input_or_one_value_twice():
    text = "g (float x) => (float a, float b, float c) { a, b, c = local.f(x) }"
    inlined = ir.to_proto(load_model(parse(text + function("f (x) => (x, y, y)", "y = Neg(x)"))))
    assert [output.name for output in inlined.graph.output] == ["a", "b", "c"]
    assert run(inlined, x=np.array(2, np.float32)) == [2, -2, -2]


def test_functions_of_the_runtimes_domain_stay_with_what_they_call():
    text = "g (float x) => (float y) { y = com.microsoft.Gelu(x) }"
    text += function("Gelu (x) => (y)", "y = local.f(x)", domain="com.microsoft")
    text += function("f (x) => (y)", "y = Relu(x)") + function("unused (x) => (y)", "y = Abs(x)")
    model = load_model(parse(text))
    assert [node.op_type for node in model.graph] == ["Gelu"]
    assert [kept.name for kept in model.functions.values()] == ["Gelu", "f"]


CALLER = "g (float x, bool c) => (float y) { y = local.f0(x, c) }"


def chain(length, body):
    links = [function(f"f{n} (x, c) => (y)", body.replace("NEXT", f"local.f{n + 1}")) for n in range(length - 1)]
    return parse(CALLER + "".join(links) + function(f"f{length - 1} (x, c) => (y)", "y = Neg(x)"))


def test_limits_on_functions():
    assert len(load_model(chain(limits.MAX_FUNCTION_DEPTH, "y = NEXT(x, c)")).graph) == 1
    assert "functions are nested" in refusal(chain(limits.MAX_FUNCTION_DEPTH + 1, "y = NEXT(x, c)"))
    assert "1,000,000 nodes" in refusal(chain(60, "a = NEXT(x, c) y = NEXT(a, c)"))
    assert "subgraphs are nested" in refusal(chain(30, f"y = {branching('t = NEXT(x, c)')}"))
    assert "calls itself" in refusal(chain(2, "y = local.f0(x, c)"))
    assert "opset 11" in refusal(parse(CALLER + function("f0 (x, c) => (y)", "y = Softmax(x)", opset=11)))
    assert "too many inputs" in refusal(parse(CALLER + function("f0 (x) => (y)", "y = Neg(x)")))


@pytest.mark.parametrize("depth", [limits.MAX_SUBGRAPH_DEPTH, limits.MAX_SUBGRAPH_DEPTH + 1, 40, 400])
def test_limit_on_subgraphs(tmp_path, depth):
    model = parse("g (float x) => (float x) {}")
    graph = model.graph
    for _ in range(depth):
        graph = (
            graph.node.add(op_type="Nest", domain="local")
            .attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH)
            .g
        )
        graph.name = "body"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    for source in (model, tmp_path / "m.onnx"):
        if depth > limits.MAX_SUBGRAPH_DEPTH:
            assert "subgraphs are nested" in refusal(source)
        else:
            assert len(list(load_model(source).graph.all_nodes())) == depth


@pytest.mark.parametrize("layout", ["mapped", "small", "external", "functions"])
def test_mutated_files_load_and_save_or_raise_input_error(tmp_path, layout):
    model = chain(3, f"a = NEXT(x, c) y = {branching('t = Elu<alpha = 0.5>(a)')}")
    if layout != "functions":
        model = weighted(width=2 if layout == "small" else 32)
    original = save(model, tmp_path / "m.onnx", layout == "external").read_bytes()
    weights = [tensor.tobytes() for tensor in tensors_of(load_model(model)) if tensor.nbytes > 1000]
    blanked = original
    for weight in weights:
        blanked = blanked.replace(weight, b"\xff" * len(weight))
    structure = [position for position, byte in enumerate(blanked) if byte != 0xFF]
    generator, refused, rounds = random.Random(layout), 0, int(os.environ.get("FUZZ_ROUNDS", 400))
    path = tmp_path / "mutant.onnx"
    for _ in range(rounds):
        data = bytearray(original)
        for position in generator.sample(structure, generator.choice([1, 1, 2])):
            byte = generator.choice([generator.randrange(256), generator.randrange(32), original[position] ^ 1])
            data[position : position + 1] = bytes([byte] * generator.choice([1] * 12 + [0, 2]))
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        try:
            loaded = load_model(path)
        except InputError as error:
            assert str(error).isprintable()
            refused += 1
            continue
        assert all(tensor.numpy().size == tensor.size for tensor in tensors_of(loaded))
        with stage(loaded, None) as staged:
            assert staged.size > 0
    assert 0 < refused < rounds
