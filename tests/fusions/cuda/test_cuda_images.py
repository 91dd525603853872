"""Group norm, channels-last layers and the other kernels for diffusion models."""

import pytest
from harness import EXPORTS, optimized, verified
from small_graphs import graph

PICTURE = "float[B,8,H,W] x"


def norm(x="x", y="y", groups=2, gain="W8x1x1"):
    return (
        f"{y}_r = Reshape({x}, [0, {groups}, -1]); {y}_n = InstanceNormalization({y}_r, W{groups}, W{groups});"
        f"{y}_s = Shape({x}); {y}_b = Reshape({y}_n, {y}_s); {y}_m = Mul({y}_b, {gain}); {y} = Add(W8x1x1, {y}_m);"
    )


def conv(x, y):
    return f"{y} = Conv<pads = [1, 1, 1, 1]>({x}, W8x8x3x3, W8);"


def on_cuda(body, inputs=PICTURE, opset=18, **options):
    return verified(graph(inputs, body, opset), **options)


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        (norm(), 11),
        (norm(gain="1.5"), 18),
        ("y = GroupNormalization<num_groups = 4, epsilon = 0.1>(x, W8, W8)", 21),
        (
            "r = Reshape(x, [0, 2, 4, -1]); n = InstanceNormalization(r, W2, W2); f = Reshape(n, [0, 8, -1]);"
            "m = Add(f, W8x1); y = Mul(W1x8x1, m)",
            18,
        ),
    ],
)
def test_group_norm_is_one_node(body, opset):
    ops = on_cuda(body, opset=opset).ops
    assert (ops["GroupNorm"], ops["InstanceNormalization"], ops["Mul"], ops["Add"]) == (1, 0, 0, 0)


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_group_norm_keeps_its_standard_form_elsewhere(target):
    assert optimized(graph(PICTURE, norm()), target=target).ops["InstanceNormalization"] == 1


@pytest.mark.parametrize(
    "body",
    [
        norm(groups=8),  # an odd number of channels in each group
        "r = Reshape(x, [1, 2, -1]); n = InstanceNormalization(r, W2, W2); s = Shape(x); y = Reshape(n, s)",
        "r = Reshape(x, [0, 16, -1]); n = InstanceNormalization(r, W16, W16); s = Shape(x); y = Reshape(n, s)",
    ],
)
def test_other_groupings_are_left(body):
    assert "GroupNorm" not in on_cuda(body, "float[B,8,4,W] x").ops


def test_a_gain_along_another_axis_stays_outside():
    ops = on_cuda(norm(gain="W8"), "float[B,8,H,8] x").ops
    assert (ops["GroupNorm"], ops["Mul"]) == (1, 1)


@pytest.mark.parametrize(
    ("gate", "activation"),
    [
        ("g = Sigmoid(n); y = Mul(n, g)", 1),
        ("k = Mul(n, 1.7); g = Sigmoid(k); y = Mul(n, g)", 0),
        ("g = Sigmoid(n); y = Mul(n, g); y2 = Neg(n)", 0),
    ],
)
def test_group_norm_takes_silu(gate, activation):
    assert on_cuda(norm(y="n") + gate).attributes("GroupNorm")["activation"] == activation


@pytest.mark.parametrize(
    ("step", "transposes"),
    [
        ("s = Tanh(a)", 2),
        ("s = Mul(a, W8x1x1)", 2),
        ("s = Pad(a, [0, 0, 1, 0, 0, 0, 2, 3])", 2),
        ("s = Pad(a, [1, 2], 0.5, [-1])", 2),
        ('s = Resize(a, "", [1.0, 1.0, 2.0, 3.0])', 2),
        ('s = Resize<axes = [3]>(a, "", [2.0])', 2),
        ('d = Shape(a); e = Mul(d, [1, 1, 1, 2]); s = Resize(a, "", "", e)', 2),
        ("t = Relu(a); s = Concat<axis = 2>(a, t)", 2),
        ('s = Resize<mode = "linear">(a, "", [1.0, 1.0, 2.0, 2.0])', 4),
        ("s = Softmax<axis = 2>(a)", 4),
    ],
)
def test_transposes_between_layers_cancel(step, transposes):
    ops = on_cuda(conv("x", "c") + norm("c", "a") + step + ";" + conv("s", "z") + norm("z")).ops
    assert (ops["NhwcConv"], ops["Conv"], ops["Transpose"]) == (2, 0, transposes)


def test_convolutions_without_a_group_norm_keep_their_layout():
    assert on_cuda(conv("x", "c") + conv("c", "y")).ops == {"Conv": 2}


@pytest.mark.parametrize(
    ("skip", "fused"),
    [
        ("k = Tanh(a)", True),
        ("k = Unsqueeze(t, [2, 3])", True),
        ("u = ReduceMean(t, [0]); k = Unsqueeze(u, [2, 3])", False),  # the kernel does not repeat it over the batch
    ],
)
def test_skip_group_norm(skip, fused):
    body = norm(y="a") + conv("a", "c") + skip + "; z = Add(k, c);" + norm("z") + "y2 = Neg(z)"
    result = on_cuda(body, PICTURE + ", float[B,8] t")
    assert (result.ops["SkipGroupNorm"], result.ops["Add"]) == (fused, not fused)
    assert len(result.inputs("NhwcConv")) == (2 if fused else 3)


def test_skip_group_norm_verifies_in_an_old_opset():
    assert "SkipGroupNorm" in on_cuda(norm(y="a") + conv("a", "c") + "z = Add(a, c);" + norm("z"), opset=11).ops


@pytest.mark.parametrize(
    ("width", "gate", "fused"),
    [
        (2560, "g = Gelu(r); y = Mul(g, l)", True),
        (256, "g = Gelu(r); y = Mul(l, g)", False),
        (2560, "g = Gelu(l); y = Mul(g, r)", False),
        (2560, 'g = Gelu<approximate = "tanh">(r); y = Mul(l, g)', False),
    ],
)
def test_bias_split_gelu(width, gate, fused):
    body = f"p = MatMul(x, W4x{width}); b = Add(p, W{width}); l, r = Split<axis = -1, num_outputs = 2>(b); {gate}"
    assert on_cuda(body, "float[B,S,4] x", 20).ops["BiasSplitGelu"] == fused


@pytest.mark.parametrize(("skip", "fused"), [("B,S,4", True), ("1,S,4", False)])
def test_bias_add(skip, fused):
    body = "p = MatMul(x, W4x4); b = Add(p, W4); y = Add(k, b)"
    assert on_cuda(body, f"float[B,S,4] x, float[{skip}] k").ops["BiasAdd"] == fused


@pytest.mark.parametrize("name", ["unet-torchscript-sdpa-op17", "vae_decoder-dynamo-sdpa-op18"])
@pytest.mark.parametrize("float16", [False, True])
def test_exports_are_transposed_only_at_their_ends(name, float16):
    result = verified(EXPORTS / f"{name}.onnx", float16=float16)
    assert result.ops["Transpose"] == 2
    assert not {"Conv", "InstanceNormalization", "Softmax"} & set(result.ops)
