"""Compares outputs, and keeps the tally of one verification."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
import onnx_ir as ir

from .result import Mismatch

# A change in the last bit of a dynamically quantized model's weights already moves its outputs by 6e-2.
TOLERANCES = {ir.DataType.FLOAT: 2e-4, ir.DataType.FLOAT16: 2e-2, ir.DataType.BFLOAT16: 8e-2, ir.DataType.INT8: 0.15}

# Two draws of rounding noise can be this many times apart; but no noise excuses a difference above the second figure.
NOISE_MARGIN, MOST_NOISE = 10, 2e-3
# Larger magnitudes stand for "masked". As the scale of an output they would hide every other difference.
_SENTINEL = 1e30


class DifferenceTally:
    """Raises Mismatch at the first output that differs too much."""

    def __init__(self, tolerance: float, exact_labels: bool = True, on_average: bool = False) -> None:
        self.tolerance = tolerance
        self._exact_labels = exact_labels
        self._on_average = on_average
        self._squares: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))  # of the errors, and of the values
        self._labels: Counter[str] = Counter()
        self._wrong_labels: Counter[str] = Counter()
        self.largest: float | None = None
        """None until some element has been compared."""

    def compare(self, name: str, want: Any, got: Any, covered: np.ndarray | None = None) -> None:
        """`covered` marks the elements to compare. The others only have to be finite where the original is."""
        if isinstance(want, dict) and isinstance(got, dict) and list(want) == list(got):
            want, got = np.array(list(want.values())), np.array(list(got.values()))
        if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
            for pair in zip(want, got):
                self.compare(name, *pair)
        elif isinstance(want, np.ndarray) and isinstance(got, np.ndarray):
            if want.shape != got.shape:
                raise Mismatch(f"output {name!r} has shape {got.shape}, not {want.shape}")
            keep = np.broadcast_to(True if covered is None else covered, want.shape)
            if want.dtype.kind in "biuOUS":
                self._compare_labels(name, want[keep], got[keep])
            else:
                self._compare_numbers(name, _widened(want), _widened(got), keep)
        elif want is not None or got is not None:
            raise Mismatch(f"output {name!r} holds other items than the original's")

    def worst_average(self) -> tuple[float, str]:
        """The largest root mean square error, relative to the output's own, and that output."""
        errors = [((wrong / (whole or 1.0)) ** 0.5, name) for name, (wrong, whole) in self._squares.items()]
        return max(errors, default=(0.0, ""))

    def finish(self) -> None:
        error, name = self.worst_average()
        if error > self.tolerance:
            raise Mismatch(
                f"output {name!r} differs by {error:.1e} on average, "
                f"as a root mean square error relative to its own (tolerance {self.tolerance:g})"
            )
        for name, wrong in self._wrong_labels.items():
            if wrong > self.tolerance * self._labels[name]:
                raise Mismatch(f"output {name!r} differs in {wrong} of {self._labels[name]} elements over all samples")

    def _compare_labels(self, name: str, want: np.ndarray, got: np.ndarray) -> None:
        wrong = int(np.count_nonzero(want != got))
        if wrong and self._exact_labels:
            raise Mismatch(f"output {name!r} differs in {wrong} of {want.size} elements")
        self._labels[name] += want.size
        self._wrong_labels[name] += wrong
        if want.size:
            self.largest = self.largest or 0.0

    def _compare_numbers(self, name: str, want: np.ndarray, got: np.ndarray, keep: np.ndarray) -> None:
        ordinary = np.abs(want) < _SENTINEL
        if (ordinary & ~np.isfinite(got)).any():
            raise Mismatch(f"output {name!r} is not finite where the original is")
        extreme = keep & ~ordinary & ~np.isnan(want)
        if extreme.any() and not self._same_extremes(want[extreme], got[extreme]):
            raise Mismatch(f"output {name!r} differs where the original is infinite or nearly so")
        keep = keep & ordinary
        if not keep.all():
            want, got = want[keep], got[keep]
        if want.size:
            difference = float(np.abs(want - got).max()) / (float(np.abs(want).max()) or 1.0)
            self.largest = max(self.largest or 0.0, difference)
            if self._on_average:
                self._squares[name] += [np.square(part, dtype=np.float64).mean() for part in (want - got, want)]
            elif difference > self.tolerance:
                raise Mismatch(
                    f"output {name!r} differs by {difference:.1e} of its "
                    f"largest magnitude (tolerance {self.tolerance:g})"
                )

    def _same_extremes(self, want: np.ndarray, got: np.ndarray) -> bool:
        if not self._exact_labels:  # In float16 the lowest value is far smaller.
            return bool((np.sign(want) * got > 1e4).all())
        with np.errstate(all="ignore"):
            return bool(np.isclose(got, want, rtol=self.tolerance, atol=0).all())


def _widened(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.itemsize >= 4 else array.astype(np.float32)


def is_finite(value: Any) -> bool:
    """True also of what holds no floats."""
    return not isinstance(value, np.ndarray) or value.dtype.kind != "f" or bool(np.isfinite(value).all())
