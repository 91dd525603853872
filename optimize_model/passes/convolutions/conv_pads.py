"""The padding of a convolution, however it is given."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ...graph.nodes import attribute


def conv_pads(conv: ir.Node, reach: Sequence[int]) -> list[int]:
    """Before each axis and then after each, for a convolution of stride 1."""
    less, more = [total // 2 for total in reach], [total - total // 2 for total in reach]
    automatic = {"SAME_UPPER": less + more, "SAME_LOWER": more + less, "VALID": [0] * 2 * len(reach)}
    return automatic.get(attribute(conv, "auto_pad"), list(attribute(conv, "pads", automatic["VALID"])))
