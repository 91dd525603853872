"""What an output means to its user, and so how to measure what a lossy flag cost it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ...errors import OptionError
from ...models.settings import Settings
from ...models.signature import Signature
from ...runtime.feeds import Feeds
from ...runtime.session import Outputs
from ..sameness.positions import real_tokens
from .intervals import Estimate, mean

Scores = dict[str, np.ndarray]
"""For each name, an entry for every unit: a token, an embedding, a label or an image. "row" says whose it is."""

_ROWS_AT_ONCE = 16
_NEIGHBOURS = 10


class Task(ABC):
    measure: ClassVar[str]
    """The loss that --max-loss bounds."""
    unit: ClassVar[str]
    fewest: ClassVar[int]
    """Units; fewer say little."""
    unnoticed: ClassVar[float]
    """The default bound."""
    broken: ClassVar[float]
    """A loss beyond which the model no longer does its job."""
    negligible: ClassVar[float] = 0.0
    """A distance that is not worth any speed."""
    power: ClassVar[float] = 1.0
    """The loss grows with the distance to this power."""
    counts: ClassVar[bool] = False
    """Whether each unit is either kept or changed."""

    def __init__(self, signature: Signature, output: str, settings: Settings) -> None:
        self.signature, self.output, self.settings = signature, output, settings

    @abstractmethod
    def keep(self, feeds: Feeds, outputs: Outputs) -> Scores:
        """The little that has to be remembered of the original's outputs."""

    @abstractmethod
    def scores(self, kept: Scores, feeds: Feeds, outputs: Outputs) -> Scores:
        """With a "distance": a smooth loss in which the errors of layers add up."""

    def loss(self, scores: Scores) -> Estimate:
        return mean(scores["distance"], scores["row"])

    def expected_loss(self, scores: Scores) -> float:
        """With less chance in it, where the loss counts rare events."""
        return self.loss(scores).value

    @abstractmethod
    def figures(self, scores: Scores) -> dict[str, Estimate]: ...

    def against_labels(self, scores: Scores, labels: Sequence[Any]) -> dict[str, Estimate]:
        """Figures of both models, from the label that the data gives each unit."""
        return {}

    def flaw(self, scores: Scores) -> str | None:
        """What is broken, although the loss does not show it."""
        return None

    def from_option(self, max_loss: float) -> float:
        if max_loss >= 0.5:
            raise OptionError(f"--max-loss is {self.measure} for this model, so give a small number such as 0.01")
        return max_loss

    def as_option(self, loss: float) -> float:
        return loss

    def _units(self, feeds: Feeds, output: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A vector for each row, or for each real token of it, and the row that each is from."""
        if output.ndim != 3:
            return output.reshape(len(output), -1), np.arange(len(output))
        real = self._real(feeds, output)
        return output.reshape(-1, output.shape[2]) if real.all() else output[real], np.nonzero(real)[0]

    def _real(self, feeds: Feeds, output: np.ndarray) -> np.ndarray:
        real = real_tokens(self.signature, feeds)
        if real is None or real.shape[1] < output.shape[1] or len(real) not in (1, len(output)):
            return np.ones(output.shape[:2], bool)
        return np.broadcast_to(real[:, -output.shape[1] :], output.shape[:2])


class NextTokens(Task):
    """Of the original's distribution, the likeliest tokens are kept, and all the others count as one."""

    measure, unit, fewest, negligible = "the KL divergence", "tokens", 1000, 1e-3
    unnoticed, broken = 0.015, 0.4
    _likeliest: ClassVar[int] = 1024

    def keep(self, feeds: Feeds, outputs: Outputs) -> Scores:
        logits, rows = self._units(feeds, outputs[self.output])
        count = min(self._likeliest, logits.shape[1])
        ids = np.zeros((len(logits), count), np.int32)
        for at in range(0, len(logits), _ROWS_AT_ONCE):
            piece = logits[at : at + _ROWS_AT_ONCE].astype(np.float32, copy=False)
            ids[at : at + _ROWS_AT_ONCE] = np.argpartition(piece, -count, axis=1)[:, -count:]
        return {"row": rows, "ids": ids, "shares": _shares(logits, ids), "best": logits.argmax(axis=1)}

    def scores(self, kept: Scores, feeds: Feeds, outputs: Outputs) -> Scores:
        logits, _ = self._units(feeds, outputs[self.output])
        want, got = kept["shares"].astype(np.float64), _shares(logits, kept["ids"])
        # The last two terms sum to 0, and take the rounding of the shares out of the result.
        divergence = (want * np.log(want / got) - want + got).sum(axis=1)
        return {"row": kept["row"], "distance": divergence, "before": kept["best"], "after": logits.argmax(axis=1)}

    def figures(self, scores: Scores) -> dict[str, Estimate]:
        same = mean(scores["before"] == scores["after"], scores["row"])
        return {"kl_divergence": self.loss(scores), "same_next_token": same}

    def from_option(self, max_loss: float) -> float:
        return max_loss


def _shares(logits: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The probabilities of these ids, and that of all the others. The floor keeps banned tokens finite."""
    shares = np.zeros((len(ids), ids.shape[1] + 1), np.float32)
    for at in range(0, len(ids), _ROWS_AT_ONCE):
        piece, chosen = logits[at : at + _ROWS_AT_ONCE].astype(np.float32), ids[at : at + _ROWS_AT_ONCE]
        weights = np.exp(np.maximum(piece - piece.max(axis=1, keepdims=True), -60))
        top = np.take_along_axis(weights, chosen, axis=1)
        np.put_along_axis(weights, chosen, 0, axis=1)
        both = np.column_stack([top, weights.sum(axis=1, dtype=np.float64) + 1e-30])
        shares[at : at + _ROWS_AT_ONCE] = both / both.sum(axis=1, keepdims=True)
    return shares


class Labels(NextTokens):
    measure, unit, fewest, negligible, power = "the share of labels changed", "labels", 100, 3e-3, 0.5
    unnoticed, broken, counts = 0.01, 0.1, True
    _likeliest = 16

    def scores(self, kept: Scores, feeds: Feeds, outputs: Outputs) -> Scores:
        best = np.argsort(kept["shares"][:, :-1], axis=1)[:, -2:]
        margin = np.diff(np.log(np.take_along_axis(kept["shares"], best, axis=1)))[:, 0]
        logits = np.take_along_axis(self._units(feeds, outputs[self.output])[0], kept["ids"], axis=1)
        shift = np.minimum(np.diff(np.take_along_axis(logits, best, axis=1).astype(np.float32))[:, 0], 60) - margin
        return super().scores(kept, feeds, outputs) | {"margin": margin, "shift": shift}

    def loss(self, scores: Scores) -> Estimate:
        return mean(scores["before"] != scores["after"], scores["row"])

    def expected_loss(self, scores: Scores) -> float:
        """How often a label would change, if its margin over the runner-up moved as those of the others did."""
        shifts = np.sort(np.abs(scores["shift"]))
        return float(np.mean(1 - np.searchsorted(shifts, scores["margin"], "right") / len(shifts)) / 2)

    def figures(self, scores: Scores) -> dict[str, Estimate]:
        return {"labels_kept": self.loss(scores).complement()}

    def against_labels(self, scores: Scores, labels: Sequence[Any]) -> dict[str, Estimate]:
        named = self.settings.get("id2label")
        classes = {str(name).lower(): key for key, name in named.items()} if isinstance(named, dict) else {}
        numbers = [str(classes.get(str(label).lower(), label)).removesuffix(".0") for label in labels]
        if len(np.unique(scores["row"])) < len(labels) or not all(map(str.isdecimal, numbers)):
            return {}
        truth = np.array([int(number) for number in numbers])
        sides = {"original_accuracy": "before", "accuracy": "after"}
        return {name: mean(scores[side] == truth, scores["row"]) for name, side in sides.items()}

    from_option = Task.from_option


class Embeddings(Task):
    measure, unit, fewest, negligible = "1 minus the cosine", "embeddings", 30, 2e-3
    unnoticed, broken = 0.003, 0.02
    _BROKEN_TOKENS = 0.1

    def keep(self, feeds: Feeds, outputs: Outputs) -> Scores:
        """Token outputs are pooled. A mean hides what happens to single tokens, so three of them are kept too."""
        output = outputs[self.output].astype(np.float32)
        if output.ndim == 2:
            return {"row": np.arange(len(output)), "vector": _unit(output)}
        real = self._real(feeds, output)
        places = [np.flatnonzero(row) if row.any() else np.zeros(1, int) for row in real]
        tokens = np.array([row[at[[0, len(at) // 2, -1]]] for row, at in zip(output, places)])
        pooling = self.settings.read("1_Pooling/config.json")
        if pooling.get("pooling_mode_cls_token") or pooling.get("pooling_mode") == "cls":
            pooled = tokens[:, 0]
        elif pooling.get("pooling_mode_lasttoken") or pooling.get("pooling_mode") == "lasttoken":
            pooled = tokens[:, -1]
        else:
            pooled = np.where(real[..., None], output, 0).sum(axis=1)
        return {"row": np.arange(len(output)), "vector": _unit(pooled), "tokens": _unit(tokens)}

    def scores(self, kept: Scores, feeds: Feeds, outputs: Outputs) -> Scores:
        got = self.keep(feeds, outputs)
        scores = {"row": kept["row"], "want": kept["vector"], "got": got["vector"]}
        if "tokens" in kept:
            scores["tokens"] = np.square(kept["tokens"] - got["tokens"]).sum(axis=-1).mean(axis=-1) / 2
        return scores | {"distance": np.square(kept["vector"] - got["vector"]).sum(axis=-1) / 2}

    def figures(self, scores: Scores) -> dict[str, Estimate]:
        figures = {"cosine": self.loss(scores).complement(), "lowest_cosine": Estimate(1 - scores["distance"].max())}
        if (count := min(_NEIGHBOURS, len(scores["row"]) // 3)) == 0:
            return figures
        before, after = (np.argsort(-v @ v.T, axis=1)[:, 1 : count + 1] for v in (scores["want"], scores["got"]))
        kept = (before[:, :, None] == after[:, None]).any(axis=-1).mean(axis=-1)
        return figures | {"nearest_neighbours_kept": mean(kept, scores["row"], limits=(0, 1))}

    def flaw(self, scores: Scores) -> str | None:
        loss = scores["tokens"].mean() if "tokens" in scores else 0
        return f"single tokens have a cosine of {1 - loss:.3f}" if loss > self._BROKEN_TOKENS else None


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=-1, keepdims=True)
    return (vectors / np.maximum(lengths, 1e-30)).astype(np.float32)


class Numbers(Task):
    measure, unit, fewest, negligible, power = "the relative RMS error", "outputs", 10, 5e-4, 0.5
    unnoticed, broken = 0.02, 0.25

    def keep(self, feeds: Feeds, outputs: Outputs) -> Scores:
        output = outputs[self.output]
        values = self._units(feeds, output)[0] if output.ndim == 3 else output
        return {"row": np.zeros(1, int), "values": values.reshape(1, -1)}

    def scores(self, kept: Scores, feeds: Feeds, outputs: Outputs) -> Scores:
        want, got = kept["values"].astype(np.float64), self.keep(feeds, outputs)["values"].astype(np.float64)
        finite = np.isfinite(want)
        error, size = (np.square(np.where(finite, values, 0)).sum(axis=1) for values in (want - got, want))
        return {"row": kept["row"], "distance": error / np.maximum(size, 1e-30)}

    def loss(self, scores: Scores) -> Estimate:
        return mean(np.sqrt(scores["distance"]), scores["row"])

    def figures(self, scores: Scores) -> dict[str, Estimate]:
        return {"relative_rms_error": self.loss(scores)}


class Ranking(Task):
    measure, unit, fewest, negligible, power = "the share of pairs that change order", "scores", 50, 1e-2, 0.5
    unnoticed, broken = 0.01, 0.1

    def keep(self, feeds: Feeds, outputs: Outputs) -> Scores:
        values = outputs[self.output].astype(np.float64).ravel()
        return {"row": np.arange(len(values)), "want": values}

    def scores(self, kept: Scores, feeds: Feeds, outputs: Outputs) -> Scores:
        got = self.keep(feeds, outputs)["want"]
        return kept | {"got": got, "distance": np.square(kept["want"] - got)}

    def loss(self, scores: Scores) -> Estimate:
        before, after = (np.sign(values[:, None] - values) for values in (scores["want"], scores["got"]))
        changed = (before != after).sum(axis=1) / max(len(before) - 1, 1)
        return mean(changed, scores["row"], limits=(0, 1), widened=2)  # Each pair counts for two scores.

    def figures(self, scores: Scores) -> dict[str, Estimate]:
        largest = Estimate(math.sqrt(scores["distance"].max()))
        return {"pairs_kept_in_order": self.loss(scores).complement(), "largest_score_change": largest}


class Images(Task):
    measure, unit, fewest, negligible = "the PSNR in dB", "images", 5, 5e-5
    unnoticed, broken = 10**-4, 10**-2.5

    def keep(self, feeds: Feeds, outputs: Outputs) -> Scores:
        pixels, rows = self._units(feeds, outputs[self.output])
        return {"row": rows, "pixels": pixels.astype(np.float32)}

    def scores(self, kept: Scores, feeds: Feeds, outputs: Outputs) -> Scores:
        """The peak is the original image's own range, without its most extreme pixels."""
        low, high = np.percentile(kept["pixels"], [0.1, 99.9], axis=-1)
        error = np.square(kept["pixels"] - self.keep(feeds, outputs)["pixels"]).mean(axis=-1)
        return {"row": kept["row"], "distance": error / np.maximum(np.square(high - low), 1e-30)}

    def figures(self, scores: Scores) -> dict[str, Estimate]:
        return {"psnr_db": in_option_units(self, self.loss(scores))}

    def from_option(self, max_loss: float) -> float:
        if max_loss < 1:
            raise OptionError(f"--max-loss is {self.measure} for this model, so give a number such as 35")
        return 10 ** (-max_loss / 10)

    def as_option(self, loss: float) -> float:
        return -10 * math.log10(max(loss, 1e-20))


def in_option_units(task: Task, loss: Estimate) -> Estimate:
    ends = sorted(map(task.as_option, loss.interval or ()))
    return Estimate(task.as_option(loss.value), (ends[0], ends[1]) if ends else None)
