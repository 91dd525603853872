"""The inputs of a decoder that only running a model can give: encoder states, target tokens and KV caches."""

from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from ...errors import InputError
from ...models.signature import Axis, Role, Signature, read_signature
from ...runtime import feeds
from ...runtime.feeds import Feeds, fixed_size, sizes_of, token_inputs
from ...runtime.session import Outputs, Session
from ...storage import load_model
from .files import require_beside, special_token

_MOST_GENERATED = 24  # tokens
_STEPS_A_TEXT = 4


def completed(signature: Signature, given: Feeds) -> Feeds:
    return feeds.completed(signature, given, sizes_of(signature, given).get(Axis.PAST, 0))


class Runner:
    """A model that is loaded when it first runs."""

    def __init__(self, source: Path | onnx.ModelProto, signature: Signature | None = None) -> None:
        self.source, self.signature = source, signature or read_signature(load_model(source))
        self.path = source if isinstance(source, Path) else None

    @cached_property
    def session(self) -> Session:
        return Session(self.source)

    def __call__(self, given: Feeds) -> Outputs:
        return self.session.run(completed(self.signature, given))

    def with_tokens(self, ids: np.ndarray) -> Feeds:
        if not (specs := token_inputs(self.signature, Axis.LENGTH)):
            raise InputError("this decoder takes no token ids; give --data .npz files with all the inputs")
        return {specs[0].name: ids}


def reads_an_encoder(signature: Signature) -> bool:
    return bool(signature.with_role(Role.CONTEXT, Role.CROSS_PAST))


def decode_steps(model: Runner, ids: np.ndarray, places: range) -> list[Feeds]:
    """The samples that feed the tokens at these places one at a time, each with the KV cache of those before it."""
    single = fixed_size(model.signature, Axis.LENGTH) == 1
    samples, cache, done = [], Feeds(), 0
    for place in places:
        while done < place:
            end = done + 1 if single else place
            outputs, done = model(model.with_tokens(ids[:, done:end]) | cache), end
            cache = {name: outputs[present] for name, present in model.signature.presents.items()}
        samples.append(completed(model.signature, model.with_tokens(ids[:, place : place + 1]) | cache))
    return samples


class Continuer:
    """Makes the samples of an encoder-decoder, or of its decoder alone, from what the encoder is fed.

    The encoder, and the first step of a decoder that takes a cross-attention cache, are files of the same export.
    """

    def __init__(self, model: Runner) -> None:
        self._model = self.encoder = self._first_step = model
        if reads_an_encoder(model.signature):
            self.encoder = Runner(require_beside(model.path, "encoder_model.onnx"))
        if model.signature.with_role(Role.CROSS_PAST) and not model.signature.with_role(Role.CACHE_BRANCH):
            self._first_step = Runner(require_beside(model.path, "decoder_model.onnx", "decoder_model_merged.onnx"))
        self._start, self._end = (special_token(model.path, f"{name}_token_id") for name in ("decoder_start", "eos"))
        if self._start is None:
            raise InputError("this --data needs a config.json with decoder_start_token_id beside the model; add it")

    def __call__(self, source: Feeds) -> list[Feeds]:
        states = None if self.encoder is self._model else next(iter(self.encoder(source).values()))

        def given(model: Runner, ids: list[int]) -> Feeds:
            context = {spec.name: states for spec in model.signature.with_role(Role.CONTEXT)}
            return (source if states is None else context) | model.with_tokens(np.array([ids]))

        ids = [self._start or 0]
        while True:
            outputs = self._first_step(given(self._first_step, ids))
            if len(ids) == _MOST_GENERATED or (len(ids) > 2 and ids[-1] == self._end):
                break
            ids.append(int(next(iter(outputs.values()))[0, -1].argmax()))
        if self._first_step is self._model:
            return [completed(self._model.signature, given(self._model, ids))]
        places = range(len(ids) - 1, 0, -max(len(ids) // _STEPS_A_TEXT, 1))
        return [self._step(given(self._model, [ids[place]]), outputs, place) for place in places]

    def _step(self, given: Feeds, first_step: Outputs, place: int) -> Feeds:
        signature = self._model.signature
        for spec in signature.with_role(Role.PAST, Role.CROSS_PAST):
            if (cache := first_step.get(spec.present or spec.name.replace("past_key_values", "present"))) is None:
                raise InputError(f"the first step gives no KV cache for {spec.name!r}; give --data .npz files")
            given[spec.name] = cache.take(range(place), spec.axes.index(Axis.PAST)) if Axis.PAST in spec.axes else cache
        return completed(signature, given)


def last_step(model: Runner, sample: Feeds) -> Feeds | None:
    """The decode step that ends a decoder-only model's prompt; None for any other sample."""
    signature, sizes = model.signature, sizes_of(model.signature, sample)
    if (
        not signature.presents
        or reads_an_encoder(signature)
        or sizes.get(Axis.PAST)
        or fixed_size(signature, Axis.LENGTH)
    ):
        return None
    ids = sample[token_inputs(signature, Axis.LENGTH)[0].name]
    return decode_steps(model, ids, range(ids.shape[1] - 1, ids.shape[1]))[0]
