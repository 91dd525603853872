"""Judges the texts that a model writes freely, against those that the original wrote."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...inputs.data.files import library
from ...runtime.feeds import Feeds
from ...runtime.session import Outputs
from .intervals import Estimate, mean
from .tasks import Scores, Task

REPLIES = "replies"
"""The name under which the texts are passed, as if they were an output."""
_MOST_BLANK = 0.05


class _Texts(Task):
    fewest, power = 30, 0.5

    def keep(self, feeds: Feeds, outputs: Outputs) -> Scores:
        return {"row": np.arange(len(outputs[REPLIES])), "before": outputs[REPLIES]}

    def scores(self, kept: Scores, feeds: Feeds, outputs: Outputs) -> Scores:
        return kept | {"after": outputs[REPLIES], "distance": kept["before"] != outputs[REPLIES]}

    @abstractmethod
    def _figure(self, references: np.ndarray, texts: np.ndarray) -> tuple[str, Estimate]: ...

    def figures(self, scores: Scores) -> dict[str, Estimate]:
        name, figure = self._figure(scores["before"], scores["after"])
        return {name: figure, "same_replies": mean(~scores["distance"], scores["row"])}

    def against_labels(self, scores: Scores, labels: Sequence[Any]) -> dict[str, Estimate]:
        references = np.array([str(label) for label in labels], object)
        (name, before), (_, after) = (self._figure(references, scores[side]) for side in ("before", "after"))
        return {f"original_labelled_{name}": before, f"labelled_{name}": after}

    def flaw(self, scores: Scores) -> str | None:
        blank = sum(
            bool(before.strip()) and not after.strip() for before, after in zip(scores["before"], scores["after"])
        )
        return (
            f"{blank} of {len(scores['row'])} are blank" if blank > max(_MOST_BLANK * len(scores["row"]), 1) else None
        )


class Replies(_Texts):
    measure, unit = "1 minus chrF / 100", "replies"
    unnoticed, broken = 0.2, 0.3

    def loss(self, scores: Scores) -> Estimate:
        value, interval, error = self._figure(scores["before"], scores["after"])[1]
        return Estimate(value / 100, interval and (interval[0] / 100, interval[1] / 100), error / 100).complement()

    def _figure(self, references: np.ndarray, texts: np.ndarray) -> tuple[str, Estimate]:
        """The figure is that of the whole corpus, and its spread that of the sentences."""
        chrf = library("sacrebleu", "text").CHRF()
        each = np.array([100.0 if a == b else chrf.sentence_score(b, [a]).score for a, b in zip(references, texts)])
        value = 100.0 if (references == texts).all() else chrf.corpus_score(list(texts), [list(references)]).score
        spread = mean(each, np.arange(len(each)), np.array([len(text) for text in references]), limits=(-1e9, 1e9))
        reach = spread.interval and spread.interval[1] - spread.value
        return "chrf", Estimate(
            value, None if reach is None else (max(value - reach, 0), min(value + reach, 100)), spread.error
        )


class Transcripts(_Texts):
    measure, unit = "the word error rate", "transcripts"
    unnoticed, broken = 0.03, 0.15

    def loss(self, scores: Scores) -> Estimate:
        return self._figure(scores["before"], scores["after"])[1]

    def _figure(self, references: np.ndarray, texts: np.ndarray) -> tuple[str, Estimate]:
        """Case and punctuation do not count."""
        jiwer = library("jiwer", "audio")
        plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
        found = [
            jiwer.process_words(*(" ".join(plain(text).split()) for text in pair)) for pair in zip(references, texts)
        ]
        words = np.array([max(row.hits + row.substitutions + row.deletions, 1) for row in found])
        errors = np.array([row.substitutions + row.deletions + row.insertions for row in found])
        return "word_error_rate", mean(errors / words, np.arange(len(words)), words)
