"""What a graph's use of its inputs says about them: which tables they index, and how far a token can look."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from ..graph.ops import RANDOM

_MOVES = {"Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Neg", "Abs", "Min", "Max", "Clip", "Where", "Concat"}
_COMPARISONS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
# For each lookup operator: the slot of an index, and the slot of the table that it reads.
_LOOKUPS = {"Gather": {1: 0}, "GatherBlockQuantized": {1: 0}, "EmbedLayerNormalization": {0: 2, 1: 4, 8: 3}}
_PRODUCTS = {"MatMul", "Gemm", "Conv", "Einsum", "Attention", "MatMulNBits"}
_LARGEST_CONSTANT_READ = 1 << 24
_MOST_AXES = 8


class Usage:
    """Answers questions about one model, nested bodies included. Local functions must have been inlined."""

    def __init__(self, model: ir.Model) -> None:
        self.nodes = list(model.graph.all_nodes())
        operands = dict.fromkeys(value for node in self.nodes for value in node.inputs if value is not None)
        self.constants = {value: tensor for value in operands if (tensor := _tensor(value)) is not None}

    def readers(self, sources: Iterable[ir.Value], through: set[str] = _MOVES) -> Iterator[tuple[ir.Node, int]]:
        """Each node and slot that reads a source's elements, directly or through the given operators."""
        pending = list(sources)
        seen = set(pending)
        while pending:
            for node, slot in pending.pop().uses():
                yield node, slot
                if node.op_type in through and (slot == 0 or node.op_type not in _MOVES):
                    fresh = [value for value in node.outputs if value not in seen]
                    seen.update(fresh)
                    pending += fresh

    def table_rows(self, indices: Iterable[ir.Value], *, clipped: bool = True) -> int | None:
        """The rows of the smallest weight table that these values index, even after clipping or only without."""
        rows = []
        for node, slot in self.readers(indices, _MOVES | (_ARITHMETIC if clipped else {"Add", "Mul"})):
            if slot in _LOOKUPS.get(node.op_type, {}) and node.attributes.get_int("axis", 0) == 0:
                table = _stored(node.inputs[_LOOKUPS[node.op_type][slot]])
                if table is not None and len(table.shape) == 2:
                    rows.append(table.shape.numpy()[0])
        return min(rows, default=None)

    def counters(self) -> list[ir.Value]:
        """The values that count tokens: ranges, running sums and stored runs of consecutive integers."""
        computed = [out for node in self.nodes if node.op_type in ("Range", "CumSum") for out in node.outputs]
        return computed + [value for value, tensor in self.constants.items() if _counts_up(tensor)]

    def is_inverted_or_tested(self, value: ir.Value) -> bool:
        """Whether the value is read the way a 0/1 mask is: as `1 - value`, or as a truth value."""
        return any(
            (node.op_type == "Sub" and slot == 1 and _scalar(node.inputs[0]) == 1)
            or (node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.BOOL)
            for node, slot in self.readers([value])
        )

    def is_added(self, value: ir.Value) -> bool:
        return any(node.op_type in ("Add", "Attention") for node, _ in self.readers([value]))

    def first_convolution(self, image: ir.Value) -> tuple[int, int] | None:
        """The input channels and the stride of the convolution that reads the image."""
        for node, slot in self.readers([image], {"Identity", "Cast", "Pad", "Sub", "Div", "Mul", "Add"}):
            if node.op_type == "Conv" and slot == 0 and (weight := _stored(node.inputs[1])) is not None:
                stride = (node.attributes.get_ints("strides") or [1])[0]
                return weight.shape.numpy()[1] * node.attributes.get_int("group", 1), stride
        return None

    def kernel_width(self, state: ir.Value) -> int | None:
        """That of the 1-D convolution which reads this state in front of its new input."""
        for node, slot in self.readers([state], {"Identity", "Cast", "Concat", "Slice"}):
            if node.op_type == "Conv" and slot == 0 and (weight := _stored(node.inputs[1])) is not None:
                return weight.shape.numpy()[-1]
        return None

    def patch_grid(self) -> int | None:
        """The side of the square of patches that a stored (1, positions, width) table covers."""
        for tensor in self.constants.values():
            shape = tensor.shape.numpy()
            if len(shape) == 3 and shape[0] == 1 and shape[1] >= 4 and shape[2] > 1:
                return math.isqrt(shape[1])
        return None

    def leading_sizes(self) -> list[tuple[int | None, int | None]]:
        """The first two sizes that each Reshape asks for, where they are stored; the commonest first."""
        pairs: Counter[tuple[int | None, int | None]] = Counter()
        for node in self.nodes:
            if node.op_type == "Reshape" and len(sizes := _stored_sizes(node.inputs[-1])) >= 2:
                pairs[sizes[0], sizes[1]] += 1
        return [pair for pair, _ in pairs.most_common() if any(pair)]

    def upsamples_in_time(self) -> bool:
        """Whether it has a strided 1-D ConvTranspose, as vocoders do."""
        strides = (node.attributes.get_ints("strides", [1]) for node in self.nodes if node.op_type == "ConvTranspose")
        return any(len(stride) == 1 and stride[0] > 1 for stride in strides)

    def is_random(self) -> bool:
        return any(n.op_type in RANDOM and (n.op_type != "Dropout" or len(n.inputs) > 2) for n in self.nodes)

    def multiplies_in(self, dtype: ir.DataType) -> bool:
        """Whether a product or a convolution reads a weight of this type, or a value cast to it."""
        sources = [value for value, tensor in self.constants.items() if tensor.dtype == dtype]
        sources += [n.outputs[0] for n in self.nodes if n.op_type == "Cast" and n.attributes.get_int("to") == dtype]
        return any(node.op_type in _PRODUCTS for node, _ in self.readers(sources, _MOVES - {"Cast", "CastLike"}))

    def reach(self, positions: Iterable[ir.Value]) -> tuple[bool, int | None]:
        """Whether some attention may be causal, and the narrowest window that some attention may have.

        Both err towards yes. They only excuse padding positions from comparison, and prove nothing about a mask.
        """
        counted = set(self.readers([*positions, *self.counters()], _MOVES | _ARITHMETIC))
        causal, windows = False, []
        for node in self.nodes:
            causal |= node.op_type in ("Trilu", "GroupQueryAttention")
            causal |= any(node.attributes.get_int(flag) == 1 for flag in ("is_causal", "unidirectional"))
            windows.append(max(node.attributes.get_int("local_window_size", 0), 0))
            if node.op_type == "Trilu":
                windows += _offsets(node.inputs[1:])
            elif node.op_type in _COMPARISONS and counted & {(node, 0), (node, 1)}:
                if self.table_rows(node.outputs):  # It sorts distances into buckets, and masks nothing.
                    continue
                causal |= {(node, 0), (node, 1)} <= counted
                windows += _offsets(node.inputs)
        for tensor in self.constants.values():
            if (band := _band(tensor)) is not None:
                causal |= band[0]
                windows.append(band[1])
        return causal, min((window for window in windows if window > 1), default=None)


def _tensor(value: ir.Value) -> ir.TensorProtocol | None:
    node = value.producer()
    if node is None:
        return value.const_value
    attribute = next(iter(node.attributes.values()), None) if node.op_type == "Constant" else None
    if attribute is None or attribute.is_ref():
        return None
    if attribute.name in ("value_int", "value_ints", "value_float"):
        return ir.tensor(np.array(attribute.value))
    return attribute.as_tensor() if attribute.name == "value" else None


def _stored(
    value: ir.Value | None, through: Iterable[str] = ("Identity", "Cast", "DequantizeLinear")
) -> ir.TensorProtocol | None:
    while value is not None and (node := value.producer()) is not None and node.op_type in through and node.inputs:
        value = node.inputs[0]
    return None if value is None else _tensor(value)


def _scalar(value: ir.Value | None) -> float | None:
    tensor = _stored(value, _MOVES | {"Neg"})
    if tensor is None or tensor.size != 1 or not (tensor.dtype.is_integer() or tensor.dtype.is_floating_point()):
        return None
    number = float(tensor.numpy().item())
    return number if math.isfinite(number) else None


def _stored_sizes(shape: ir.Value | None) -> list[int | None]:
    """None stands for a size that is computed or left open."""
    node, tensor = None if shape is None else shape.producer(), _stored(shape)
    if node is not None and node.op_type == "Concat":
        sizes = [_scalar(part) for part in node.inputs]
    elif tensor is not None and tensor.dtype == ir.DataType.INT64 and tensor.size <= _MOST_AXES:
        sizes = tensor.numpy().ravel().tolist()
    else:
        sizes = []
    return [int(size) if size and size > 0 else None for size in sizes]


def _offsets(values: Iterable[ir.Value | None], depth: int = 4) -> list[int]:
    """The sizes of the constants that are these values, or were added to them."""
    found = []
    for value in values:
        node = None if value is None else value.producer()
        if (number := _scalar(value)) is not None:
            found.append(int(abs(number)))
        elif node is not None and depth and node.op_type in _MOVES | {"Add", "Sub"}:
            found += _offsets(node.inputs[: 1 if node.op_type in _MOVES else 2], depth - 1)
    return found


def _counts_up(tensor: ir.TensorProtocol) -> bool:
    if tensor.dtype not in (ir.DataType.INT64, ir.DataType.INT32) or not 8 <= tensor.size <= _LARGEST_CONSTANT_READ:
        return False
    return bool((np.diff(tensor.numpy().ravel()) == 1).all())


def _band(tensor: ir.TensorProtocol) -> tuple[bool, int] | None:
    """For a stored square mask: whether it hides later tokens, and its window (0 for none)."""
    shape = tensor.shape.numpy()
    if len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] < 4 or not 0 < tensor.size <= _LARGEST_CONSTANT_READ:
        return None
    if tensor.dtype != ir.DataType.BOOL and (len(shape) == 2 or tensor.dtype == ir.DataType.STRING):
        return None  # A square matrix of numbers is a weight, and reading it would cost its size.
    square = tensor.numpy().reshape(-1, *shape[-2:])[0]
    seen = square == square[0, 0]
    if seen.all() or not seen.diagonal().all():
        return None
    return not seen[0, 1], 0 if seen[-1].all() else int(seen[-1].sum())
