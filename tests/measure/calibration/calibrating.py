"""Calibrates a small graph directly, with the squared error of a row as its loss."""

import numpy as np

from optimize_model.config import Config
from optimize_model.measure.calibration import Probes, calibrate
from optimize_model.models.roles import read_signature
from optimize_model.passes.actions import Actions
from optimize_model.passes.rewriting import before_quantizing, rewrite_model
from optimize_model.progress import Progress
from optimize_model.runtime.feeds import Sample
from optimize_model.storage import load_model, stage


def squared_error(feeds, want, got):
    rows = {name: np.moveaxis(got[name] - want[name], 1 if want[name].ndim == 4 else -1, -1) for name in want}
    return float(sum(np.square(found, dtype=float).sum(-1).mean() for found in rows.values()))


def calibration_of(model, feeds, folder, bits=8, rows="many", padded=(), progress=lambda text: None):
    samples, padded = ([Sample("sample", fed) for fed in part] for part in (feeds, padded))
    program = before_quantizing(loaded := load_model(model), _actions(loaded))
    probes = Probes(samples[:2], [output.name for output in model.graph.output], squared_error)
    settings = {"bits": bits, "rows": rows, "in_float16": False, "ids": ["input_ids"], "switches": {}, "padded": padded}
    return calibrate(program, samples, probes, folder, step=lambda title: progress, **settings)


def quantized(model, recipes):
    loaded = load_model(model)
    with stage(rewrite_model(loaded, _actions(loaded, recipes), Progress()).model, None) as staged:
        return staged.to_proto()


def weights_of(calibration):
    """By the name of the stored matrix."""
    return {weight.matrices[0].stored.name: weight for weight in calibration.allocation.cheapest}


def correlated(rows, depth, seed):
    """Rows that vary in few directions, whatever the seed the same ones."""
    mixing = np.random.default_rng(0).normal(size=(depth, depth)) * np.logspace(0, -2, depth)[:, None]
    return (np.random.default_rng(seed).normal(size=(rows, depth)) @ mixing).astype(np.float32)


def _actions(model, recipes=None):
    return Actions(Config(quantize="int8"), read_signature(model), recipes=recipes)
