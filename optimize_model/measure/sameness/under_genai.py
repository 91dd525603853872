"""Checks a finished folder in onnxruntime-genai itself, with its own padding, KV buffer and search."""

from __future__ import annotations

import importlib.util
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from ...inputs import conversations
from ...inputs.sampling import Run
from ...models.decoders import LONGEST_RUN, Ports, ports_of
from ...runtime import genai_worker
from ...runtime.feeds import Feeds, Sample
from ...runtime.process import Refused, RuntimeMissing, free_dropped_sessions
from ...runtime.session import RUN_LIMIT_SECONDS, Session, has_gpu
from . import generation
from .reference import Reference
from .result import Verification

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_MEL_DEVIATION = 0.5


def is_installed() -> bool:
    return importlib.util.find_spec("onnxruntime_genai") is not None


def check(
    folder: Path, content: dict[str, Any], reference: Reference, encoder: Path | None
) -> tuple[Verification, list[str]]:
    """`content` is that of genai_config.json, and `encoder` is the original one. Returns warnings too."""
    if not is_installed():
        extra = "genai-cuda" if reference.target.on_gpu else "genai"
        return Verification("skipped", f"onnxruntime-genai is not installed; install optimize-model[{extra}]"), []
    config, ports, target = content["model"], ports_of(reference.signature), reference.target
    room = config["context_length"] - 1  # One token is left for the search, which stops at the context's end.
    runs, features, cross = list(reference.runs), Feeds(), None
    try:
        if encoder:
            written = Session(folder / config["encoder"]["filename"], target)
            # A lossy encoder had its own check, and what it makes of noise says nothing about speech.
            judge = Session(encoder) if reference.comparison.tolerance is None else written
            features, cross = _encoded(judge, ports, config["encoder"]["outputs"])
            features = written.cast(features)
            del written, judge
        if encoder or not runs or _longest(ports, runs) > room:
            runs = conversations.record(Session(reference.original), reference.signature, room, cross=cross)
    except (Refused, RuntimeMissing) as obstacle:
        return Verification("skipped", f"the original does not generate: {obstacle}"), []
    samples = [sample for sample, _ in runs]
    fed = np.concatenate([sample.feeds[ports.ids].ravel() for sample in samples])
    unused = int(np.bincount(fed, minlength=config["vocab_size"]).argmin())
    scripts = [_script(ports, part, unused, features) for part in conversations.split(samples)]
    if "speculative" in content:  # The single steps after the first prompt, all in one run.
        steps = list(takewhile(lambda ids: ids.shape[1] == 1, scripts[0]["steps"][1 : 1 + LONGEST_RUN]))
        scripts.append(scripts[0] | {"steps": [scripts[0]["steps"][0], *steps], "at_once": ports.logits})
        runs += [
            (replace(sample, label="a run of guesses, one token"), want) for sample, want in runs[: 1 + len(steps)]
        ]
    free_dropped_sessions()
    answer = _ask(os.path.abspath(folder), not (target.on_gpu and has_gpu()), unused, scripts)
    if "error" in answer:
        return Verification("failed", " ".join(answer["error"].split())[:300]), []
    where = f"onnxruntime-genai {answer['version']} on {'the CPU' if answer['on_cpu'] else 'CUDA'}"
    warnings = []
    if missing := [name for name in TOKENIZER_FILES if not (folder / name).exists()]:
        warnings.append(f"the export has no {missing[0]}, so GenAI's Tokenizer will not load; pass token ids")
    elif answer["tokenizer"]:
        warnings.append(f"GenAI's Tokenizer does not load ({answer['tokenizer'][:200]}); pass it token ids")
    return generation.judge(runs, answer["logits"], reference.tally(), where), warnings


def _longest(ports: Ports, runs: list[Run]) -> int:
    texts = conversations.split(sample for sample, _ in runs)
    return max(sum(sample.feeds[ports.ids].shape[1] for sample in text) for text in texts)


def _encoded(session: Session, ports: Ports, names: dict[str, str]) -> tuple[Feeds, Feeds]:
    """Random features, and the cross-attention cache that an encoder makes of them."""
    ((name, (_, dims)),) = session.inputs.items()
    shape = (conversations.ROWS, dims[1], dims[2] if isinstance(dims[2], int) else 3000)
    features = session.cast({name: np.random.default_rng(0).normal(0, _MEL_DEVIATION, shape)})
    outputs = session.run(features)
    patterns = names["cross_present_key_names"], names["cross_present_value_names"]
    return features, {past: outputs[patterns[index % 2] % (index // 2)] for index, past in enumerate(ports.cross)}


def _script(ports: Ports, samples: list[Sample], padding: int, features: Feeds) -> dict[str, Any]:
    steps = []
    for sample in samples:
        ids = sample.feeds[ports.ids]
        real = np.arange(ids.shape[1]) < conversations.new_lengths(ports, sample)[:, None]
        steps.append(np.where(real, ids, padding).astype(np.int32))
    return {"steps": steps, "inputs": {name: rows[: len(steps[0])] for name, rows in features.items()}}


def _ask(*arguments: Any) -> dict[str, Any]:
    command = [sys.executable, "-P", genai_worker.__file__]
    request = pickle.dumps(sys.path) + pickle.dumps(arguments)
    limit = 10 * RUN_LIMIT_SECONDS
    try:
        done = subprocess.run(command, input=request, capture_output=True, timeout=limit)
    except subprocess.TimeoutExpired:
        return {"error": f"generating took more than {limit:.0f} s"}
    return pickle.loads(done.stdout) if done.stdout else {"error": f"it crashed with status {done.returncode}"}
