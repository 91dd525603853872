"""Tasks whose result is a decision that is read from the outputs: an answer, boxes, or integers."""

from __future__ import annotations

import numpy as np

from ...runtime.feeds import Feeds
from ...runtime.session import Outputs
from .intervals import Estimate, mean
from .tasks import Scores, Task

_LONGEST_ANSWER = 30  # tokens
_CONFIDENT, _STILL_FOUND, _SAME_PLACE = 0.5, 0.25, 0.5


class Choices(Task):
    measure, unit, fewest = "the share of integers changed", "integers", 100
    unnoticed, broken, power, counts = 0.01, 0.1, 0.5, True

    def keep(self, feeds: Feeds, outputs: Outputs) -> Scores:
        output = np.atleast_1d(outputs[self.output])
        real = self._real(feeds, output) if output.ndim == 2 else np.ones(output.shape, bool)
        return {"row": np.nonzero(real)[0], "values": output[real]}

    def scores(self, kept: Scores, feeds: Feeds, outputs: Outputs) -> Scores:
        return {"row": kept["row"], "distance": kept["values"] != self.keep(feeds, outputs)["values"]}

    def figures(self, scores: Scores) -> dict[str, Estimate]:
        return {"integers_kept": self.loss(scores).complement()}


class Answers(Task):
    """`output` holds the logits of an answer's first token, and `ENDS` those of its last."""

    measure, unit, fewest, negligible, power = "the share of answers changed", "answers", 100, 3e-3, 0.5
    unnoticed, broken, counts = 0.02, 0.2, True
    STARTS, ENDS = "start_logits", "end_logits"

    def keep(self, feeds: Feeds, outputs: Outputs) -> Scores:
        real = self._real(feeds, outputs[self.STARTS])
        starts, ends = (np.where(real, outputs[name].astype(np.float32), -1e9) for name in (self.STARTS, self.ENDS))
        lengths = np.arange(real.shape[1]) - np.arange(real.shape[1])[:, None]
        spans = np.where((lengths >= 0) & (lengths < _LONGEST_ANSWER), starts[:, :, None] + ends[:, None], -np.inf)
        span = spans.reshape(len(real), -1).argmax(axis=1)
        return {"row": np.arange(len(real)), "span": span, "shares": _softmax(np.stack([starts, ends], axis=1))}

    def scores(self, kept: Scores, feeds: Feeds, outputs: Outputs) -> Scores:
        got = self.keep(feeds, outputs)
        divergence = (kept["shares"] * np.log(kept["shares"] / got["shares"])).sum(axis=(1, 2))
        return {"row": kept["row"], "distance": divergence, "changed": kept["span"] != got["span"]}

    def loss(self, scores: Scores) -> Estimate:
        return mean(scores["changed"], scores["row"])

    def figures(self, scores: Scores) -> dict[str, Estimate]:
        return {"same_answer": self.loss(scores).complement()}


class Boxes(Task):
    """A confident box of either model is matched if the other has one of its class at the same place."""

    measure, unit, fewest, negligible, power = "the share of boxes without a match", "images", 30, 1e-3, 0.5
    unnoticed, broken = 0.02, 0.2
    CLASSES, PLACES = "logits", "pred_boxes"

    def keep(self, feeds: Feeds, outputs: Outputs) -> Scores:
        logits = outputs[self.CLASSES].astype(np.float32)
        # DETR has one class more than it has labels, for no object. Its successors score each class by itself.
        if logits.shape[-1] == len(self.settings.get("id2label") or ()):
            shares = (1 + np.tanh(logits / 2)) / 2
        else:
            shares = _softmax(logits)[..., :-1]
        found = {"class": shares.argmax(axis=-1), "confidence": shares.max(axis=-1)}
        return found | {"row": np.arange(len(logits)), "places": outputs[self.PLACES].astype(np.float32)}

    def scores(self, kept: Scores, feeds: Feeds, outputs: Outputs) -> Scores:
        got = self.keep(feeds, outputs)
        same = kept["class"][:, :, None] == got["class"][:, None]
        same &= _overlaps(kept["places"], got["places"]) >= _SAME_PLACE
        before, after = kept["confidence"], got["confidence"]
        lost = (before >= _CONFIDENT) & ~(same & (after >= _STILL_FOUND)[:, None]).any(axis=2)
        gained = (after >= _CONFIDENT) & ~(same & (before >= _STILL_FOUND)[:, :, None]).any(axis=1)
        count = (before >= _CONFIDENT).sum(axis=1) + gained.sum(axis=1)
        moved = np.square(before - after) + before * np.square(kept["places"] - got["places"]).sum(axis=-1)
        missed = (lost.sum(axis=1) + gained.sum(axis=1)) / np.maximum(count, 1)
        return {"row": kept["row"], "distance": moved.sum(axis=1), "missed": missed, "boxes": count}

    def loss(self, scores: Scores) -> Estimate:
        return mean(scores["missed"], scores["row"], scores["boxes"], limits=(0, 1))

    def figures(self, scores: Scores) -> dict[str, Estimate]:
        return {"boxes_matched": self.loss(scores).complement(), "boxes": Estimate(scores["boxes"].sum())}


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(np.maximum(logits - logits.max(axis=-1, keepdims=True), -60), dtype=np.float64)
    return weights / weights.sum(axis=-1, keepdims=True)


def _overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The intersection over the union, for each pair of boxes that are given by their centres and sizes."""
    a, b = first[:, :, None], second[:, None]
    sides = np.minimum(a[..., :2] + a[..., 2:] / 2, b[..., :2] + b[..., 2:] / 2)
    sides = sides - np.maximum(a[..., :2] - a[..., 2:] / 2, b[..., :2] - b[..., 2:] / 2)
    shared = np.maximum(sides, 0).prod(axis=-1)
    return shared / np.maximum(a[..., 2:].prod(axis=-1) + b[..., 2:].prod(axis=-1) - shared, 1e-30)
