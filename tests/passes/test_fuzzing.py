"""Damaged exports come out equivalent or are refused. Set FUZZ_SEEDS for a longer run."""

import os
import random

import onnx
import pytest
from harness import EXPORTS
from mutations import mutate

from optimize_model import InputError, OptionError, VerificationError, optimize
from optimize_model.graph.dims import Atom
from optimize_model.graph.sizes import Sizes

NAMES = ["bert-optimum-eager-op14", "gpt2-optimum-eager-op14", "llama-dynamo-sdpa-op20", "vae_decoder-dynamo-sdpa-op18"]


def test_the_larger_of_two_sizes_absorbs_either():
    """Without this, an Expand to such a size was spelt again and again, each time with one more Max."""
    sizes, length, batch = Sizes(None), Atom("input").dim, Atom("input").dim
    capped = sizes.minimum(length, 130)
    larger = sizes.maximum(capped, batch)
    assert sizes.maximum(capped, larger) == larger and not sizes.at_most(length, larger)


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_SEEDS", "24"))))
def test_a_mutated_export(tmp_path, seed):
    rng, output = random.Random(seed), tmp_path / "out.onnx"
    model = onnx.load(EXPORTS / f"{NAMES[seed % len(NAMES)]}.onnx")
    for _ in range(rng.randint(1, 3)):
        mutate(model, rng)
    try:
        result = optimize(model, output, target=rng.choice(["cpu", "cuda", "onnx"]))
    except (InputError, OptionError) as error:
        assert "\n" not in str(error) and not output.exists()
    except VerificationError as error:
        assert "the original accepts no generated input" in str(error) and not output.exists()
    else:
        assert len(onnx.load(output).graph.output) == len(model.graph.output)
        assert result.verification.status == "passed" or "original" in result.verification.reason
