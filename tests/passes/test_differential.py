"""A seeded differential fuzzer. Nothing is verified or repaired: each result must be right as the rules wrote it.

Both models run with the runtime's optimizations on, at sizes and magnitudes that verification does not sample.

    FUZZ_CASES=5000 pytest -n 2 tests/passes/test_differential.py
"""

import os
import random
import resource

import numpy as np
import onnx
import pytest
from arithmetic_graphs import ArithmeticGraph
from attention_graphs import CACHED, CAUSAL, GUARDED, LOWEST, MASKED, PROJECTED, QKV, REAL, SOFTMAX, block, with_cache
from harness import EXPORTS, feeds_for
from mutations import mutate
from random_graphs import RandomGraph

from optimize_model import InputError, OptionError, optimize
from optimize_model.inputs.samples import draw, nudged
from optimize_model.inputs.scenarios import Scenario, fit
from optimize_model.models.roles import read_signature
from optimize_model.runtime.feeds import Sample
from optimize_model.runtime.process import Refused, process
from optimize_model.runtime.session import Session
from optimize_model.storage import load_model

FIRST = int(os.environ.get("FUZZ_FIRST", 0))
FOUND_FAULTS = [54, 124, 214, 344, 609, 744, 864, 1069, 1329, 2159, 3389, 3624, 3724, 4554]
SEEDS = sorted({*FOUND_FAULTS, *range(FIRST, FIRST + int(os.environ.get("FUZZ_CASES", 100)))})
MUTATED = [
    "bert-optimum-eager-op14",
    "gpt2-optimum-eager-op14",
    "llama-dynamo-sdpa-op20",
    "vae_decoder-dynamo-sdpa-op18",
    "vit-dynamo-sdpa-op20",
    "bart-optimum-sdpa-op18-encoder",
    "distilbert-optimum-sdpa-op18",
]
TARGETS = [{}, {}, {"target": "onnx"}, {"target": "web"}, {"runtime": "1.21"}]


def scaled(feeds, factor):
    return {name: data * data.dtype.type(factor) if data.dtype.kind == "f" else data for name, data in feeds.items()}


def layout_case(seed, rng):
    model = RandomGraph(10_000 + seed).model(steps=rng.randint(4, 18))
    return model, [feeds_for(model, dict(zip("BSP", rng.sample([1, 2, 4, 5, 9, 11], 3)))) for _ in range(3)]


def arithmetic_case(seed, rng):
    model = ArithmeticGraph(seed).model(steps=rng.randint(2, 10))
    sizes = [{"B": 1, "S": 101}, {"B": 5, "S": 1}, {"B": 2, "S": 37}]
    return model, [scaled(feeds_for(model, size), rng.choice([1, 1e-3, 300, 1e6])) for size in sizes]


def attention_case(seed, rng):
    fill, groups = rng.choice([LOWEST, "-1e9", "-10000.0", "-inf", "-30000.0"]), rng.choice([0, 0, 2, 4])
    seen = rng.choice(["Identity(real)", "Identity(earlier)", "And(earlier, real)"])
    hiding = [
        f"s = Where(seen, dots, {fill});",
        f"hidden = Not(seen); s = Where(hidden, {fill}, dots);",
        f"bias = Where(seen, 0.0, {fill}); s = Add(dots, bias);",
        f"bias = Where(seen, 0.0, {fill}); t = Mul(dots, 0.25); s = Add(bias, t);",
        "f = Cast<to=1>(seen); kept = Mul(dots, f); g = Sub(1.0, f); bias = Mul(g, -10000.0); s = Add(kept, bias);",
    ]
    inputs, operands = (CACHED.format(groups), with_cache(groups)) if groups else (MASKED, rng.choice([QKV, PROJECTED]))
    scores = f"{REAL}{CAUSAL}seen = {seen}; {rng.choice(hiding)}"
    model = block(scores, inputs=inputs, operands=operands, softmax=rng.choice([SOFTMAX, GUARDED]))
    feeds = [feeds_for(model, dict(zip("BSP", sizes))) for sizes in ((5, 9, 31), (1, 101, 0), (4, 1, 2))]
    feeds.append(feeds[0] | {"attention_mask": feeds[0]["attention_mask"][:1]})
    return model, [scaled(feed, rng.choice([1, 1e-3, 100])) for feed in feeds]


def export_case(seed, rng):
    model = onnx.load(EXPORTS / f"{rng.choice(MUTATED)}.onnx")
    signature = read_signature(load_model(model))
    for _ in range(rng.randint(1, 2)):
        mutate(model, rng)
    side = signature.image_size or 12
    scenarios = [Scenario(5, 11, 17, "right", height=side, width=side), Scenario(1, 101, 0, height=side, width=side)]
    samples = [sample for scenario in scenarios for sample in draw(signature, fit(scenario, signature))]
    return model, [scaled(sample.feeds, rng.choice([1, 0.01, 30])) for sample in samples]


def distance(want, got):
    """Relative to the largest magnitude. What the original does not compute in finite numbers is not compared."""
    if want.shape != got.shape or want.dtype != got.dtype:
        return np.inf
    if want.dtype.kind != "f":
        return 0 if np.array_equal(want, got) else np.inf
    if not np.isfinite(want).all():
        return 0
    error = np.abs(want.astype(float) - got).max(initial=0) / max(np.abs(want).max(initial=0), 1e-30)
    return np.nan_to_num(error, nan=np.inf)


def with_last_bits_changed(model, feed):
    """How the original answers to rounding: a mutation can put a pole among its activations."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for tensor, (name, moved) in zip(model.graph.initializer, nudged(Sample("", weights)).feeds.items()):
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(moved), name))
    return Session(model, optimized=False, threads=1).run(nudged(Sample("", feed)).feeds)


@pytest.fixture(autouse=True)
def bounded_memory():
    """A mutation can ask for any amount. The runtime then refuses, in place of the machine's running out."""
    if hasattr(resource, "prlimit"):
        resource.prlimit(process()._child.pid, resource.RLIMIT_DATA, (2 << 30, 2 << 30))


@pytest.fixture(scope="module", autouse=True)
def own_process():
    yield
    process().stop()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_result_is_the_originals(seed):
    rng = random.Random(seed)
    model, feeds = [layout_case, arithmetic_case, arithmetic_case, attention_case, export_case][seed % 5](seed, rng)
    try:
        result = optimize(model, **rng.choice(TARGETS), verify=False).model
        original, plain = Session(model, threads=1), Session(model, optimized=False, threads=1)
    except (InputError, OptionError, Refused):
        assert seed % 5 == 4, "only a mutation may make a model invalid"
        return
    optimized = None
    for feed in feeds:
        try:
            expected, unoptimized = original.run(feed), plain.run(feed)
        except Refused:
            continue
        if sum(array.size for array in expected.values()) > 1 << 22:
            continue  # three sessions of that size do not fit in the bounded memory
        optimized = optimized or Session(result, threads=1)
        for name, got in optimized.run(feed).items():
            # Where the runtime's optimizations change the original itself, either answer is the original's.
            error = min(distance(want[name], got) for want in (expected, unoptimized))
            assert error <= 2e-4 or error <= 30 * distance(
                unoptimized[name], with_last_bits_changed(model, feed)[name]
            ), name
