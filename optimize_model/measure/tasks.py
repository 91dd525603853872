"""What a model's output means to its user, and so how to measure what a lossy flag cost."""

import math
import re
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from ..errors import OptionError
from ..inputs.data.sources import writes_text
from ..models.signature import Kind, Role, Signature
from ..runtime.feeds import Feeds
from ..runtime.session import Outputs
from .sameness.positions import real_tokens

# For each name, one number or one vector for every unit: a token, an embedding, a label or an image.
Scores = dict[str, np.ndarray]

_ROWS_AT_ONCE = 16
_NEIGHBOURS = 10


class Task(ABC):
    measure: ClassVar[str]
    """The loss that --max-loss bounds."""
    unit: ClassVar[str]
    fewest: ClassVar[int]
    """Units; fewer say little."""
    negligible: ClassVar[float]
    """A distance that is not worth any speed."""
    power: ClassVar[float] = 1.0
    """The loss grows with the distance to this power."""

    def __init__(self, signature: Signature, output: str) -> None:
        self.signature, self.output = signature, output

    def units(self, feeds: Feeds, output: np.ndarray) -> np.ndarray:
        return output.reshape(len(output), -1).astype(np.float32)

    @abstractmethod
    def distances(self, want: np.ndarray, got: np.ndarray) -> np.ndarray:
        """For each unit, a smooth loss in which the errors of layers add up."""

    def scores(self, want: np.ndarray, got: np.ndarray) -> Scores:
        return {"loss": self.distances(want, got)}

    def losses(self, scores: Scores) -> np.ndarray:
        return scores["loss"]

    def expected_losses(self, scores: Scores) -> np.ndarray:
        """With less chance in them, where the loss counts rare events."""
        return self.losses(scores)

    @abstractmethod
    def figures(self, scores: Scores) -> dict[str, float]: ...

    def from_option(self, max_loss: float) -> float:
        if max_loss >= 0.5:
            raise OptionError(f"--max-loss is {self.measure} for this model, so give a small number such as 0.01")
        return max_loss

    def as_option(self, loss: float) -> float:
        return loss


class NextTokens(Task):
    measure, unit, fewest, negligible = "the KL divergence", "tokens", 1000, 1e-3

    def units(self, feeds: Feeds, output: np.ndarray) -> np.ndarray:
        real = real_tokens(self.signature, feeds)
        if output.ndim == 3 and real is not None and not real.all() and real.shape[1] >= output.shape[1]:
            output = output[np.broadcast_to(real[:, -output.shape[1] :], output.shape[:2])]
        return output.reshape(-1, output.shape[-1]).astype(np.float32, copy=False)

    def distances(self, want: np.ndarray, got: np.ndarray) -> np.ndarray:
        starts = range(0, len(want), _ROWS_AT_ONCE)
        parts = [_divergences(want[at : at + _ROWS_AT_ONCE], got[at : at + _ROWS_AT_ONCE]) for at in starts]
        return np.concatenate([np.zeros(0), *parts])

    def scores(self, want: np.ndarray, got: np.ndarray) -> Scores:
        return {"loss": self.distances(want, got), "same": want.argmax(-1) == got.argmax(-1)}

    def figures(self, scores: Scores) -> dict[str, float]:
        return {"kl_divergence": scores["loss"].mean(), "same_next_token": scores["same"].mean()}

    def from_option(self, max_loss: float) -> float:
        return max_loss


class Labels(NextTokens):
    measure, unit, fewest, negligible, power = "the share of labels changed", "labels", 100, 3e-3, 0.5

    def scores(self, want: np.ndarray, got: np.ndarray) -> Scores:
        best = np.argsort(want, axis=-1)[:, -2:]
        before, after = (np.diff(np.take_along_axis(logits, best, -1))[:, 0] for logits in (want, got))
        return {"loss": want.argmax(-1) != got.argmax(-1), "margin": before, "shift": after - before}

    def expected_losses(self, scores: Scores) -> np.ndarray:
        """How often a label would change, if its margin over the runner-up moved as those of the others did."""
        shifts = np.sort(np.abs(scores["shift"]))
        return (1 - np.searchsorted(shifts, scores["margin"], "right") / len(shifts)) / 2

    def figures(self, scores: Scores) -> dict[str, float]:
        return {"labels_kept": 1 - scores["loss"].mean()}

    from_option = Task.from_option


class Embeddings(Task):
    measure, unit, fewest, negligible = "1 minus the cosine", "embeddings", 30, 2e-3

    def units(self, feeds: Feeds, output: np.ndarray) -> np.ndarray:
        """The mean over the real tokens, at length 1."""
        vectors, real = output.astype(np.float64), real_tokens(self.signature, feeds)
        if output.ndim == 3:
            is_padded = real is not None and real.shape[1] == output.shape[1]
            vectors = (np.where(np.asarray(real)[..., None], vectors, 0) if is_padded else vectors).sum(axis=1)
        return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)

    def distances(self, want: np.ndarray, got: np.ndarray) -> np.ndarray:
        return np.square(want - got).sum(-1) / 2

    def scores(self, want: np.ndarray, got: np.ndarray) -> Scores:
        return {"loss": self.distances(want, got), "want": want, "got": got}

    def figures(self, scores: Scores) -> dict[str, float]:
        figures = {"cosine": 1 - scores["loss"].mean(), "lowest_cosine": 1 - scores["loss"].max()}
        if (count := min(_NEIGHBOURS, len(scores["loss"]) // 3)) == 0:
            return figures
        before, after = (np.argsort(-v @ v.T, axis=1)[:, 1 : count + 1] for v in (scores["want"], scores["got"]))
        return figures | {"nearest_neighbours_kept": (before[:, :, None] == after[:, None]).any(-1).mean()}


class Ranking(Task):
    measure, unit, fewest, negligible, power = "the share of pairs that change order", "scores", 50, 1e-2, 0.5

    def distances(self, want: np.ndarray, got: np.ndarray) -> np.ndarray:
        return np.square(want - got).mean(-1)

    def scores(self, want: np.ndarray, got: np.ndarray) -> Scores:
        return {"want": want[:, 0], "got": got[:, 0]}

    def losses(self, scores: Scores) -> np.ndarray:
        before, after = (np.sign(values[:, None] - values) for values in (scores["want"], scores["got"]))
        return (before != after).sum(axis=1) / max(len(before) - 1, 1)

    def figures(self, scores: Scores) -> dict[str, float]:
        largest = np.abs(scores["want"] - scores["got"]).max()
        return {"pairs_kept_in_order": 1 - self.losses(scores).mean(), "largest_score_change": largest}


class Images(Task):
    measure, unit, fewest, negligible = "the PSNR in dB", "images", 5, 5e-5

    def distances(self, want: np.ndarray, got: np.ndarray) -> np.ndarray:
        """The peak is the original image's own range, without its most extreme pixels."""
        low, high = np.percentile(want, [0.1, 99.9], axis=-1)
        return np.square(want - got).mean(-1) / np.maximum(np.square(high - low), 1e-30)

    def figures(self, scores: Scores) -> dict[str, float]:
        return {"psnr_db": self.as_option(scores["loss"].mean())}

    def from_option(self, max_loss: float) -> float:
        if max_loss < 1:
            raise OptionError(f"--max-loss is {self.measure} for this model, so give a number such as 35")
        return 10 ** (-max_loss / 10)

    def as_option(self, loss: float) -> float:
        return -10 * math.log10(max(loss, 1e-20))


class Numbers(Task):
    measure, unit, fewest, negligible, power = "the relative RMS error", "outputs", 10, 5e-4, 0.5

    def units(self, feeds: Feeds, output: np.ndarray) -> np.ndarray:
        return output.reshape(1, -1).astype(np.float64)

    def distances(self, want: np.ndarray, got: np.ndarray) -> np.ndarray:
        return np.square(want - got).sum(-1) / np.maximum(np.square(want).sum(-1), 1e-30)

    def losses(self, scores: Scores) -> np.ndarray:
        return np.sqrt(scores["loss"])

    def figures(self, scores: Scores) -> dict[str, float]:
        return {"relative_rms_error": self.losses(scores).mean()}


def task_of(signature: Signature, outputs: Outputs) -> Task | None:
    """From the original's outputs for one sample; None if none of them holds floats."""
    floats = {
        name: array
        for name, array in outputs.items()
        if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size and not name.startswith("present")
    }
    if not floats:
        return None
    pooled = (name for name, array in floats.items() if array.ndim == 2 and "embed" in name)
    name = next((name for name in floats if "logits" in name), None) or next(pooled, None) or next(iter(floats))
    shape, is_embedding = floats[name].shape, re.search("embed|hidden|pool|feature", name)
    if signature.speaks or not shape:
        return Numbers(signature, name)
    if len(shape) == 4 and shape[1] in (1, 3) and signature.with_role(Role.LATENT, Role.IMAGE):
        return Images(signature, name)
    if shape[1:] in ((), (1,)) and signature.kind is Kind.ENCODER:
        return Ranking(signature, name)
    if len(shape) not in (2, 3) or shape[-1] == 1:
        return Numbers(signature, name)
    if is_embedding:
        return Embeddings(signature, name)
    if writes_text(signature):
        return NextTokens(signature, name)
    if "logits" in name or (len(shape) == 2 and signature.kind is Kind.IMAGE):
        return Labels(signature, name)
    return (Embeddings if signature.kind is Kind.ENCODER else Numbers)(signature, name)


def _divergences(want: np.ndarray, got: np.ndarray) -> np.ndarray:
    """KL(want || got) of rows of logits. The floor keeps banned tokens finite, and denormals out of the sums."""
    want, got = (np.maximum(logits - logits.max(-1, keepdims=True), -60) for logits in (want, got))
    weights = np.exp(want)
    total, other = weights.sum(-1, dtype=np.float64), np.exp(got).sum(-1, dtype=np.float64)
    return np.maximum((weights * (want - got)).sum(-1, dtype=np.float64) / total + np.log(other / total), 0)
