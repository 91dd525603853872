import numpy as np
import pytest
from harness import model_of, optimized

SIZES = ({"B": 1, "L": 5}, {"B": 2, "L": 33})
ALPHA = np.linspace(-2, 3, 8, dtype=np.float32).reshape(1, 8, 1)
NORM = """mean = ReduceMean(z, last) centred = Sub(z, mean) square = Mul(centred, centred)
    variance = ReduceMean(square, last) wide = Add(variance, epsilon) spread = Sqrt(wide) unit = Div(centred, spread)
    styled = Mul(unit, gain) x = Add(styled, shift)"""


def layer(
    before="x = Relu(z)", wave="q = Pow(s, two) m = Mul(inverse, q)", group=1, style="1,8,1", outputs="", **weights
):
    given = {"alpha": ALPHA, "inverse": 1 / ALPHA, "two": np.float32(2), "w": (6, 8 // group, 3)}
    return model_of(
        f"""g (float[B,8,L] z, float[{style}] gain, float[{style}] shift) => (float[?,?,?] y{outputs}) {{
            {before} u = Mul(alpha, x) s = Sin(u) {wave} a = Add(x, m)
            y = Conv<pads=[1,1], group={group}>(a, w)
        }}""",
        **(given | {"last": np.array([2]), "epsilon": np.float32(1e-5)} | weights),
    )


@pytest.mark.parametrize("wave", ["q = Pow(s, two) m = Mul(inverse, q)", "q = Mul(s, s) m = Div(q, alpha)"])
def test_snake_leaves_its_division_to_the_convolution(wave):
    assert optimized(layer(wave=wave), sizes=SIZES).ops == {"Relu": 1, "Mul": 2, "Sin": 1, "Add": 1, "Conv": 1}


def test_an_instance_norm_takes_a_style_and_the_frequency():
    result = optimized(layer(NORM), sizes=SIZES)
    (sine,) = (node for node in result.model.graph.node if node.op_type == "Sin")
    (norm,) = (node for node in result.model.graph.node if node.op_type == "InstanceNormalization")
    assert sine.input == norm.output and "ReduceMean" not in result.ops


@pytest.mark.parametrize("style", ["B,8,1", "1,8,L"])
def test_a_style_for_each_sample_stays_outside_the_norm(style):
    result = optimized(layer(NORM, style=style), sizes=SIZES)
    assert result.ops["InstanceNormalization"] == 1 and "instance-norm" not in result.rules


@pytest.mark.parametrize(
    "model",
    [
        layer(inverse=1.001 / ALPHA),
        layer(alpha=ALPHA * 1e-8, inverse=1e8 / ALPHA),
        layer(wave="m = Mul(inverse, s)"),
        layer(wave="q = Pow(s, two) m = Mul(gain, q)"),
        layer(group=2),
        layer(outputs=", float[?,?,?] a"),
    ],
    ids=["own amplitude", "tiny frequency", "no square", "amplitude from an input", "grouped", "read elsewhere"],
)
def test_other_periodic_activations_stay(model):
    assert "snake" not in optimized(model, sizes=SIZES).rules
