"""Which elements of an output the promise covers. It excepts query positions that may attend to nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...models.signature import Axis, Input, Role, Signature
from ...runtime.feeds import Feeds, sizes_of
from ...runtime.session import Outputs

# A comparison may spell a window of w keys with any constant from w - 1 to w + 1.
_WINDOW_SLACK = 2


class Layout(NamedTuple):
    """Where an output has its rows and its tokens."""

    batch_axis: int | None = None
    token_axis: int | None = None
    at_source: bool = False
    """Whether the tokens are those of the encoder, in a model that also has a decoder."""


def read_layouts(signature: Signature, runs: Sequence[tuple[Feeds, Outputs]]) -> dict[str, Layout]:
    """An axis holds rows or tokens when its size follows theirs in every run. Declared output shapes often lie."""
    sizes = [sizes_of(signature, feeds) for feeds, _ in runs]
    for known, (feeds, _) in zip(sizes, runs):
        if (real := real_tokens(signature, feeds)) is not None:  # an image's patches are its tokens
            known.setdefault(Axis.TOTAL, real.shape[1])
    caches = {spec.present: spec for spec in signature.inputs if spec.present and Axis.BATCH in spec.axes}
    layouts = {}
    for name in runs[0][1]:
        arrays = [(outputs[name], known) for (_, outputs), known in zip(runs, sizes)]
        shapes = [(array.shape, known) for array, known in arrays if isinstance(array, np.ndarray) and array.size]
        layouts[name] = _cache_layout(caches[name]) if name in caches else _layout(shapes)
    return layouts


def real_tokens(signature: Signature, feeds: Feeds, at_source: bool = False) -> np.ndarray | None:
    """The (batch, tokens) mask of the feeds."""
    for spec in signature.with_role(Role.MASK):
        mask = feeds.get(spec.name)
        if mask is not None and spec.axes[-1] is Axis.WIDTH and spec.patch > 1 and not at_source:
            return (mask != 0).reshape(len(mask), -1)
        if (
            mask is not None
            and mask.ndim > 1
            and mask.size
            and spec.axes[-1] is (Axis.SOURCE if at_source else Axis.TOTAL)
        ):
            return (mask != 0).reshape(len(mask), -1, mask.shape[-1]).any(axis=1)
    return None


def sighted(real: np.ndarray, causal: bool, window: int | None) -> np.ndarray:
    """The positions that have a real token within their reach."""
    length = real.shape[1]
    reach = length if window is None else max(window - _WINDOW_SLACK, 0)
    here = np.arange(length)
    first = np.maximum(here - min(reach, length), 0)
    last = here if causal else np.minimum(here + min(reach, length), length - 1)
    before = np.pad(real.cumsum(axis=1), ((0, 0), (1, 0)))
    return before[:, last + 1] > before[:, first]


def covered(
    signature: Signature, feeds: Feeds, layout: Layout, shape: tuple[int, ...], padding_zeroed: bool
) -> np.ndarray | None:
    """True at the elements to compare, in a shape that broadcasts to the output's; None for all of them."""
    real = real_tokens(signature, feeds, layout.at_source)
    rows, tokens = layout.batch_axis, layout.token_axis
    if (
        real is None
        or real.all()
        or rows is None
        or max(rows, tokens or 0) >= len(shape)
        or len(real) not in (1, shape[rows])
    ):
        return None
    seeing = sighted(real, signature.causal and not layout.at_source, signature.window)
    spread = [1] * len(shape)
    spread[rows] = len(real)
    if tokens is None or shape[tokens] > real.shape[1]:
        # A pooled output may be read from any position, and most often from the first.
        return (seeing.all(axis=1) & (real[:, 0] | (not padding_zeroed))).reshape(spread)
    spread[tokens] = shape[tokens]
    kept = (real if padding_zeroed else seeing)[:, real.shape[1] - shape[tokens] :]
    return (kept if rows < tokens else kept.T).reshape(spread)


def _cache_layout(spec: Input) -> Layout:
    at_source = spec.role is Role.CROSS_PAST
    tokens = Axis.SOURCE if at_source else Axis.PAST
    return Layout(spec.axes.index(Axis.BATCH), spec.axes.index(tokens) if tokens in spec.axes else None, at_source)


def _layout(shapes: list[tuple[tuple[int, ...], dict[Axis, int]]]) -> Layout:
    def follower(axis: Axis, taken: int | None = None) -> int | None:
        indices = (index for index in range(min((len(shape) for shape, _ in shapes), default=0)) if index != taken)
        return next((i for i in indices if all(shape[i] == known.get(axis) for shape, known in shapes)), None)

    rows = follower(Axis.BATCH)
    for axis in (Axis.LENGTH, Axis.TOTAL, Axis.SOURCE):
        if (tokens := follower(axis, rows)) is not None:
            return Layout(rows, tokens, axis is Axis.SOURCE)
    return Layout(rows)
