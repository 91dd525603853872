"""An accuracy of the report, in words."""

from collections.abc import Iterator
from typing import Any

_SHARE = "{:.1%}"
_FIGURES = {
    "kl_divergence": ("KL divergence", "{:.3g}"),
    "cosine": ("cosine", "{:.4f}"),
    "lowest_cosine": ("lowest", "{:.4f}"),
    "pairs_kept_in_order": ("pairs of scores kept in order", _SHARE),
    "largest_score_change": ("largest change of a score", "{:.3g}"),
    "psnr_db": ("PSNR", "{:.1f} dB"),
    "relative_rms_error": ("relative RMS error", "{:.3g}"),
    "boxes": ("confident boxes", "{:.0f}"),
    "chrf": ("chrF", "{:.1f}"),
    "accuracy": ("right labels", _SHARE),
    "original_accuracy": ("the original's right labels", _SHARE),
    "labelled_chrf": ("chrF against the labels", "{:.1f}"),
    "original_labelled_chrf": ("the original's chrF against the labels", "{:.1f}"),
    "labelled_word_error_rate": ("word error rate against the labels", _SHARE),
    "original_labelled_word_error_rate": ("the original's word error rate against the labels", _SHARE),
    "metric": ("the metric", "{:.4g}"),
    "original_metric": ("the original's metric", "{:.4g}"),
}


def accuracy_lines(accuracy: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each with its label."""
    yield "accuracy", _figures(accuracy)
    for other in accuracy["others"]:
        yield f"  {other['output']}", _figures(other)
    source = "your data" if accuracy["origin"] == "data" else f"{accuracy['data']}; --data measures on yours"
    yield "  measured on", f"{source} (95% intervals in brackets)"


def _figures(accuracy: dict[str, Any]) -> str:
    shown = []
    for name, figure in accuracy["figures"].items():
        words, form = _FIGURES.get(name, (name.replace("_", " "), _SHARE))
        ends = " to ".join(map(form.format, accuracy["intervals"].get(name, ())))
        shown.append(f"{words} {form.format(figure)}" + (f" [{ends}]" if ends else ""))
    return f"{', '.join(shown)}, on {accuracy['count']:,} held-out {accuracy['unit']}"
