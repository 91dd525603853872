"""Generates through onnxruntime-genai, in a process of its own so that a crash there costs only this check.

It is started as a script and imports nothing of the package. The request and the answer are pickles on its streams.
"""

import json
import os
import pickle
import sys
from typing import Any

_GREEDY = {"do_sample": False, "min_length": 0, "no_repeat_ngram_size": 0, "num_beams": 1, "repetition_penalty": 1.0}


def generate(folder: str, on_cpu: bool, unused_token: int, conversations: list[dict[str, Any]]) -> dict[str, Any]:
    import onnxruntime_genai as og

    og.disable_telemetry_events()
    config = og.Config(folder)
    # No text may end early, and no real token may look like padding.
    config.overlay(json.dumps({"model": {"eos_token_id": unused_token, "pad_token_id": unused_token}}))
    if on_cpu:
        config.clear_providers()
    model = og.Model(config)
    try:
        og.Tokenizer(model).encode("text")
        tokenizer = ""
    except RuntimeError as error:
        tokenizer = str(error)
    logits = [step for conversation in conversations for step in _converse(og, model, **conversation)]
    return {"logits": logits, "tokenizer": tokenizer, "version": og.__version__}


def _converse(og: Any, model: Any, steps: list[Any], inputs: dict[str, Any]) -> list[Any]:
    """The logits after each step's tokens. Where GenAI would choose another token, it is made to follow the steps."""
    import numpy

    params = og.GeneratorParams(model)
    params.set_search_options(batch_size=len(steps[0]), max_length=sum(ids.shape[1] for ids in steps) + 1, **_GREEDY)
    generator = og.Generator(model, params)
    for name, array in inputs.items():
        generator.set_model_input(name, array)
    generator.append_tokens(steps[0])
    logits = [numpy.array(generator.get_logits())]
    for ids in steps[1:]:
        if (logits[-1][:, 0].argmax(axis=1) != ids[:, 0]).any():
            forced = numpy.zeros_like(logits[-1])
            forced[numpy.arange(len(ids)), 0, ids[:, 0]] = 1
            generator.set_logits(forced)
        generator.generate_next_token()
        if ids.shape[1] > 1:
            generator.get_logits()  # runs the generated token, which GenAI 0.18 would otherwise get wrong
            generator.append_tokens(numpy.ascontiguousarray(ids[:, 1:]))
        logits.append(numpy.array(generator.get_logits()))
    return logits


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever GenAI prints must not land in the answer
    sys.path[:] = pickle.load(sys.stdin.buffer)
    try:
        answer = generate(*pickle.load(sys.stdin.buffer))
    except Exception as error:
        answer = {"error": str(error) or type(error).__name__}
    with answers:
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)


if __name__ == "__main__":
    main()
