"""GELU, SiLU and QuickGelu, however they are spelt."""

import numpy as np
import pytest
from harness import model_of, optimized, rewritten

NUMBERS = {
    "half": 0.5, "one": 1, "two": 2, "three": 3, "root": 2**0.5, "short": 1.41421, "inverse": 0.5**0.5,
    "falling": -(0.5**0.5), "slope": 0.79788456, "cubic": 0.044715, "quick": 1.702,
}  # fmt: skip
ERF = "a = Div(x, root)  e = Erf(a)  p = Add(e, one)"
EXACT = f"{ERF}  m = Mul(x, p)  y = Mul(m, half)"
CUBIC = "c = Pow(x, three)  d = Mul(c, cubic)  s = Add(x, d)  a = Mul(s, slope)"
TANH = f"{CUBIC}  t = Tanh(a)  p = Add(t, one)  h = Mul(x, half)  y = Mul(h, p)"
SILU = "s = Sigmoid(x)  y = Mul(x, s)"


def activation(body, outputs="y", inputs="x", opset=18, dtype="float", **weights):
    declared = [", ".join(f"{dtype}[B,S,8] {name}" for name in names.split()) for names in (inputs, outputs)]
    numbers = {name: np.array(value, "float32" if dtype == "float" else dtype) for name, value in NUMBERS.items()}
    return model_of(f"g ({declared[0]}) => ({declared[1]}) {{ {body} }}", opset, **numbers, **weights)


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        (EXACT, "Gelu"),
        (EXACT.replace("root", "short"), "Gelu"),
        (f"{ERF}  h = Mul(half, p)  y = Mul(h, x)", "Gelu"),
        ("a = Mul(inverse, x)  e = Erf(a)  h = Div(x, two)  m = Mul(h, e)  y = Add(h, m)", "Gelu"),
        ("a = Mul(x, falling)  e = Erf(a)  p = Sub(one, e)  h = Mul(x, half)  y = Mul(h, p)", "Gelu"),
        (TANH, "FastGelu"),
        (
            "u = Mul(x, slope)  v = Mul(cubic, x)  q = Mul(v, x)  r = Add(one, q)  a = Mul(u, r)  t = Tanh(a)"
            "  p = Add(one, t)  h = Mul(x, half)  y = Mul(h, p)",
            "FastGelu",
        ),
        (f"{CUBIC}  b = Mul(a, two)  t = Sigmoid(b)  y = Mul(x, t)", "FastGelu"),
        (SILU, "QuickGelu"),
        ("a = Mul(x, quick)  s = Sigmoid(a)  y = Mul(s, x)", "QuickGelu"),
        ("a = Neg(x)  s = Sigmoid(a)  y = Mul(s, x)", "QuickGelu"),
        ("s = Sigmoid(x)  p = Sub(one, s)  y = Mul(p, x)", None),
    ],
)
def test_an_activation_is_one_node(body, wanted):
    result = optimized(activation(body))
    assert result.ops == ({wanted: 1} if wanted else {"Sigmoid": 1, "Sub": 1, "Mul": 1})
    assert not result.notes  # the opset stays


def test_half_precision_constants_match():
    assert optimized(activation(TANH, dtype="float16"), tolerance=2e-3).ops == {"FastGelu": 1}


@pytest.mark.parametrize(
    "body", [f"{ERF}  y = Mul(x, p)", "m = Mul(up, x)  s = Sigmoid(x)  y = Mul(m, s)"], ids=["number", "tensor"]
)
def test_other_factors_stay_as_a_product(body):
    result = optimized(activation(body, inputs="x up"))
    assert (result.ops["Mul"], result.ops.total()) == (1, 2)


@pytest.mark.parametrize(
    "body",
    [
        EXACT.replace("root", "quick"),
        EXACT.replace("Add(e, one)", "Add(e, two)"),
        EXACT.replace("Add(e, one)", "Sub(one, e)"),
        EXACT.replace("Mul(x, p)", "Mul(up, p)"),
        TANH.replace("three", "two"),
        TANH.replace("cubic", "half"),
        "t = Tanh(x)  y = Mul(x, t)",
        "s = Sigmoid(x)  y = Mul(up, s)",
    ],
)
def test_near_misses_stay_decomposed(body):
    assert not any("Gelu" in name for name in optimized(activation(body, inputs="x up")).ops)


def test_a_gate_that_is_an_output_is_not_computed_twice():
    assert optimized(activation(SILU, outputs="y s")).ops == {"Sigmoid": 1, "Mul": 1}


def test_the_onnx_target_writes_standard_operators():
    assert optimized(activation(TANH), target="onnx").attributes("Gelu") == {"approximate": b"tanh"}
    assert optimized(activation(EXACT), target="onnx", opset=19).ops["Erf"] == 1
    assert optimized(activation(SILU), target="onnx").ops == {"Sigmoid": 1, "Mul": 1}
    own = activation("q = ms.QuickGelu(x)  y = ms.BiasGelu(q, b)", b=(8,))
    assert optimized(own, target="onnx").ops == {"Mul": 2, "Sigmoid": 1, "Add": 1, "Gelu": 1}


@pytest.mark.parametrize(("body", "wanted"), [(EXACT, "BiasGelu"), (TANH, "FastGelu"), ("y = Gelu(x)", "BiasGelu")])
@pytest.mark.parametrize("shape", [(8,), (1, 1, 8)])
def test_a_gelu_adds_its_bias(body, wanted, shape):
    assert optimized(activation(f"x = Add(w, z)  {body}", inputs="z", opset=20, w=shape)).ops == {wanted: 1}


@pytest.mark.parametrize(("shape", "outputs"), [((1,), "y"), ((8,), "y x")], ids=["one number", "sum is read"])
def test_other_sums_stay_outside(shape, outputs):
    assert optimized(activation(f"x = Add(z, w)  {EXACT}", outputs, "z", w=shape)).ops == {"Add": 1, "Gelu": 1}


def test_the_approximation_is_the_tanh_form():
    model = activation(f"x = Add(z, w)  {EXACT}", inputs="z", w=(8,))
    for source in (model, rewritten(model).model):
        assert optimized(source, gelu_approximation=True, tolerance=5e-4).ops == {"FastGelu": 1}
