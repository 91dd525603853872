"""Whether a model is a decoder that onnxruntime-genai can drive, and which of its inputs and outputs are which."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ..errors import OptionError
from .signature import Axis, Input, Role, Signature

EXPORT_AGAIN = (
    "export it with `optimum-cli export onnx --task text-generation-with-past`, "
    "or with transformers' `export_for_generation(..., multi_token_decode=True)`"
)
_CACHE_AXES = (Axis.BATCH, Axis.FREE, Axis.PAST, Axis.FREE)
_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
CAPACITY = "max_sequence_length"
"""The name of the token axis of a KV cache that is one buffer for past and present."""
WINDOW_CAPACITY = "max_window_length"
"""The same for a buffer that need only hold its layer's sliding window."""
BUFFERS = frozenset({CAPACITY, WINDOW_CAPACITY})
LONGEST_RUN = 17
"""The most tokens in a run that checks a speculation: the 16 that GenAI may propose, after the last sure one."""


@dataclass(frozen=True)
class Ports:
    """The names of a decoder's inputs and outputs."""

    ids: str
    mask: str | None
    positions: str | None
    logits: str
    presents: dict[str, str]
    """For each input of the self-attention cache, its output."""
    cross: tuple[str, ...]
    """The inputs of the cross-attention cache."""
    states: dict[str, str]
    """For each state of a short convolution or a recurrence, its output."""


def cannot_run(reason: str) -> OptionError:
    return OptionError(f"onnxruntime-genai cannot run this model: {reason}")


def _need(condition: object, reason: str) -> None:
    if not condition:
        raise cannot_run(reason)


def ports_of(signature: Signature) -> Ports:
    """Raises OptionError with the reason if GenAI could not feed the model."""
    caches = signature.with_role(Role.PAST)
    _need(caches, f"it is no decoder with a KV cache; if it is a decoder, {EXPORT_AGAIN}")
    ids, mask, positions = (_first(signature, role) for role in (Role.IDS, Role.MASK, Role.POSITIONS))
    if ids is None:
        raise cannot_run("it takes no token ids")
    tokens = [spec for spec in (ids, mask, positions) if spec is not None]
    cross, states = signature.with_role(Role.CROSS_PAST), signature.with_role(Role.STATE)
    for spec in signature.inputs:
        _need(spec in (*tokens, *caches, *cross, *states), f"GenAI has nothing to feed its input {spec.name!r}")
    for spec in tokens:
        _need(spec.dtype in _INDEX_TYPES, f"its input {spec.name!r} is {spec.dtype.name.lower()}, not int32 or int64")
        is_free = len(spec.shape) == 2 and not isinstance(spec.shape[1], int)
        _need(is_free, f"its input {spec.name!r} is not (batch, any number of tokens); {EXPORT_AGAIN}")
    _need(not mask or not positions or mask.dtype == positions.dtype, "its mask and its positions differ in type")
    _need(not cross or len(tokens) == 1, "of the decoders with cross-attention, GenAI runs only Whisper's")
    for spec in (*caches, *states):
        _need(spec.present, f"no output holds the next value of {spec.name!r}")
    for spec in caches:
        fixed = [isinstance(dim, int) for dim in spec.shape[1:]]
        layout = f"its cache {spec.name!r} is not (batch, heads, tokens, head size); {EXPORT_AGAIN}"
        _need(spec.axes == _CACHE_AXES and fixed == [True, False, True], layout)
    _need(len(caches) % 2 == 0, f"its keys and values are not separate inputs; {EXPORT_AGAIN}")
    presents = {spec.name: spec.present or "" for spec in caches}
    others = [name for name in signature.outputs if name not in signature.presents.values()]
    _need("logits" in others or len(others) == 1, "it has no output named 'logits'")
    return Ports(
        ids=ids.name,
        mask=mask.name if mask else None,
        positions=positions.name if positions else None,
        logits="logits" if "logits" in others else others[0],
        presents=presents,
        cross=tuple(spec.name for spec in cross),
        states={spec.name: spec.present or "" for spec in states},
    )


def _first(signature: Signature, role: Role) -> Input | None:
    return next(iter(signature.with_role(role)), None)


def speculation_obstacle(signature: Signature) -> str | None:
    """Why GenAI cannot speculate with this decoder."""
    if signature.with_role(Role.CROSS_PAST):
        return "GenAI does not speculate for an encoder-decoder"
    if signature.with_role(Role.STATE):
        return "a recurrent state cannot take back a wrong guess"
    return None
