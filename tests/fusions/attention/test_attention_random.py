"""Seeded random masks and layouts. Whatever the reader makes of them, the results stay the same."""

import random

import pytest
from attention_graphs import AHEAD, CACHED, LOWEST, MASKED, PROJECTED, REAL, block, fused, with_cache
from harness import feeds_for, optimized, session_of
from small_graphs import graph

SIZES = ({"B": 2, "S": 9, "P": 4}, {"B": 1, "S": 1, "P": 7}, {"B": 3, "S": 6, "P": 0})


def random_condition(rng, lines, depth):
    name = f"c{len(lines)}_{depth}"
    if depth == 0 or rng.random() < 0.2:
        if rng.random() < 0.3:
            return "real"
        compared = rng.choice(["ahead"] * 5 + ["row", "column", "distance"])
        test = rng.choice(["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"])
        lines.append(f"{name} = {test}({compared}, {rng.choice([0, 0, 0, 1, -1, -3, 2])});")
    elif rng.random() < 0.2:
        lines.append(f"{name} = Not({random_condition(rng, lines, depth - 1)});")
    else:
        a, b = (random_condition(rng, lines, depth - 1) for _ in range(2))
        lines.append(f"{name} = {rng.choice(['And'] * 4 + ['Or', 'Xor'])}({a}, {b});")
    return name


@pytest.mark.parametrize("seed", range(40))
def test_random_masks(seed):
    rng, lines = random.Random(seed), [REAL, AHEAD, "distance = Abs(ahead);"]
    condition, groups = random_condition(rng, lines, 2), rng.choice([0, 2, 4])
    lines.append(f"bias = Where({condition}, 0.0, {LOWEST}); s = Add(dots, bias);")
    inputs, operands = (CACHED.format(groups), with_cache(groups)) if groups else (MASKED, PROJECTED)
    model = block("".join(lines), inputs=inputs, operands=operands)
    # Inputs on which each query sees some key: elsewhere the values may differ.
    probe = session_of(block("".join(lines) + "y3 = ReduceMax(s, [3]);", inputs=inputs, operands=operands))
    feeds = [feeds_for(model, sizes) for sizes in SIZES]
    feeds += [feed | {"attention_mask": feed["attention_mask"] * 0 + 1} for feed in feeds]
    seeing = [feed for feed in feeds if not groups or probe.run(["y3"], feed)[0].min() > -1e30]
    fused(model, feeds=seeing or [feeds_for(model, {"B": 1, "S": 1, "P": 0})], target=rng.choice(["cpu", "onnx"]))


@pytest.mark.parametrize("seed", range(40))
def test_random_layouts(seed):
    """All axes have size 2 or 4, so that any permutation runs, and only the strides can tell what it means."""
    rng, lines = random.Random(seed), []

    def shuffled(name):
        if rng.random() < 0.4:
            return name
        perm = rng.sample(range(6), 6) if rng.random() < 0.5 else [*rng.sample(range(4), 4), 4, 5]
        lines.append(f"{name}1 = Reshape({name}, [2, 2, 2, 2, 2, 2]); {name}2 = Transpose<perm={perm}>({name}1);")
        lines.append(f"{name}3 = Reshape({name}2, [2, 2, 4, 4]);")
        return name + "3"

    lines.append(f"dots = MatMul({shuffled('q')}, {shuffled('k')});")
    lines.append(f"s = Add({shuffled('dots')}, W{rng.choice(['4', '4x4', '2x1x1x4', '2x4x1'])});")
    lines.append(f"p = Softmax<axis={rng.choice([3, 3, 3, 2])}>({shuffled('s')});")
    lines.append(f"y = MatMul({shuffled('p')}, {shuffled('v')})")
    result = optimized(graph(", ".join(f"float[2,2,4,4] {name}" for name in "qkv"), "".join(lines)))
    assert result.blocks.fused + len(result.blocks.left) == 1
