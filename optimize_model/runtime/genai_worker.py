"""Generates through onnxruntime-genai, in a process of its own so that a crash there costs only this check.

It is started as a script and imports nothing of the package. The request and the answer are pickles on its streams.
"""

import json
import os
import pickle
import sys
from pathlib import Path
from typing import Any

_GREEDY = {"do_sample": False, "min_length": 0, "no_repeat_ngram_size": 0, "num_beams": 1, "repetition_penalty": 1.0}
_OWN_STEPS = 8


def generate(folder: str, on_cpu: bool, unused_token: int, conversations: list[dict[str, Any]]) -> dict[str, Any]:
    import onnxruntime_genai as og

    on_cpu = on_cpu or not og.is_cuda_available()

    def load() -> Any:
        config = og.Config(folder)
        # No text may end early, and no real token may look like padding.
        config.overlay(json.dumps({"model": {"eos_token_id": unused_token, "pad_token_id": unused_token}}))
        if on_cpu:
            config.clear_providers()
        return og.Model(config)

    og.disable_telemetry_events()
    model = load()
    try:
        og.Tokenizer(model).encode("text")
        tokenizer = ""
    except RuntimeError as error:
        tokenizer = str(error)
    _with_own_settings(og, model, **conversations[0])
    path = Path(folder, "genai_config.json")
    if "draft" in (content := json.loads(written := path.read_bytes()))["model"]:
        # No option turns a draft off, and with one GenAI takes no batch.
        del model, content["model"]["draft"]
        path.write_text(json.dumps(content))
        try:
            model = load()
        finally:
            path.write_bytes(written)
    logits = [step for conversation in conversations for step in _converse(og, model, **conversation)]
    return {"logits": logits, "tokenizer": tokenizer, "version": og.__version__, "on_cpu": on_cpu}


def _started(og: Any, model: Any, params: Any, prompt: Any, inputs: dict[str, Any]) -> Any:
    generator = og.Generator(model, params)
    for name, array in inputs.items():
        generator.set_model_input(name, array)
    generator.append_tokens(prompt)
    return generator


def _with_own_settings(og: Any, model: Any, steps: list[Any], inputs: dict[str, Any]) -> None:
    """Raises if GenAI rejects the folder's sampling, beams or speculation."""
    params = og.GeneratorParams(model)
    params.set_search_options(batch_size=len(steps[0]), max_length=steps[0].shape[1] + min(len(steps), _OWN_STEPS))
    generator = _started(og, model, params, steps[0], inputs)
    while not generator.is_done():
        generator.generate_next_token()


def _converse(og: Any, model: Any, steps: list[Any], inputs: dict[str, Any], at_once: str = "") -> list[Any]:
    """The logits after each step's tokens. Where GenAI would choose another token, it is made to follow the steps.

    With `at_once`, the name of the logits, all steps after the prompt are one run.
    """
    import numpy

    params = og.GeneratorParams(model)
    params.set_search_options(batch_size=len(steps[0]), max_length=sum(ids.shape[1] for ids in steps) + 1, **_GREEDY)
    params.set_speculative_options(ngram_size=0)
    if len(steps[0]) > 1:
        params.set_search_options(chunk_size=0)
    generator = _started(og, model, params, steps[0], inputs)
    logits = [numpy.array(generator.get_logits())]
    if at_once and steps[1:]:
        generator.append_tokens(numpy.hstack(steps[1:]))
        return logits + numpy.split(numpy.array(generator.get_output(at_once), numpy.float32), len(steps) - 1, axis=1)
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
