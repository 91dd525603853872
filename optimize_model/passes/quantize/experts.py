"""Routed experts on integers: MoE becomes QMoE."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import attribute, attributes, op, optional
from ...graph.program import Program
from ...graph.rule import Replacement
from ...storage import release
from ...targets.kernels import has_kernel
from ...targets.operators.experts import LAYERS, LOGITS, quantized_tile
from .exemptions import KEPT_FLOAT
from .packing import unsigned
from .recipes import Recipe, Recipes, nearest, recipe_key
from .schemes import BLOCKS_4, BLOCKS_8, USUAL_BLOCK, Scheme
from .weights import Matrix


@dataclass(frozen=True)
class ExpertStack(Matrix):
    """One layer of all experts, (experts, channels, depth), read with each expert's channels after the last one's."""

    channel_axis: int = 1

    @property
    def channels(self) -> int:
        return facts.static(facts.shape(self.stored)[0] * facts.shape(self.stored)[1])

    @contextmanager
    def mapped(self) -> Iterator[np.ndarray]:
        tensor = facts.fact(self.stored).tensor
        assert tensor is not None
        yield tensor.numpy().reshape(self.channels, -1)
        release(tensor)


def find_experts(program: Program, dtype: ir.DataType | None = None) -> dict[ir.Node, list[Matrix]]:
    """Each MoE that QMoE can replace, with its two layers. `dtype` is the one that they will have, if not theirs."""
    nodes = [node for node in program.graph.all_nodes() if op(node) == "ms.MoE"]
    fit = {
        node
        for node in nodes
        if not KEPT_FLOAT.get(node) and _is_plain(node) and expert_schemes(program, node, 8, dtype)
    }
    stacks = {node: [node.inputs[weight] for weight, _ in LAYERS] for node in nodes if node in fit}
    return {
        node: [ExpertStack(stack) for stack in own if stack]
        for node, own in stacks.items()
        if all(stack and fit.issuperset(stack.consumers()) for stack in own)
    }


def _is_plain(node: ir.Node) -> bool:
    """As the fusion writes it. An input's own MoE may route or lay out its weights in ways that QMoE does not."""
    first, second = (optional(node, weight) for weight, _ in LAYERS)
    if len(node.inputs) > LAYERS[-1][-1] + 1 or not (first and second and all(map(facts.is_constant, (first, second)))):
        return False
    halves = 2 if attribute(node, "activation_type") == "swiglu" else 1
    experts, width, hidden = facts.shape(second)
    routes_alike = attribute(node, "normalize_routing_weights") and not attribute(node, "use_sparse_mixer")
    in_turn = attribute(node, "swiglu_fusion", 0) == halves - 1
    in_order = facts.shape(first) == (experts, halves * hidden, width) and facts.fact(node.inputs[0]).shape
    return bool(routes_alike and in_turn and in_order and in_order[-1] == width)


def expert_schemes(program: Program, node: ir.Node, bits: int, dtype: ir.DataType | None = None) -> list[Scheme]:
    """With `bits` or more. Blocks must divide both widths, and only the hidden layer can be padded."""
    second = optional(node, LAYERS[-1][0])
    if second is None or not has_kernel(program, "ms.QMoE", dtype or facts.dtype(second)):
        return []
    _, width, hidden = map(facts.static, facts.shape(second))
    sizes = [size for size in BLOCKS_8 if width % size == 0 and size < 2 * max(hidden, USUAL_BLOCK)]
    if program.target.on_gpu:
        sizes = [USUAL_BLOCK] * (width % quantized_tile(on_gpu=True) == 0)
    return [blocks[size] for blocks in ((BLOCKS_4, BLOCKS_8) if bits == 4 else (BLOCKS_8,)) for size in sizes]


@dataclass
class QuantizedExperts:
    """`scheme` is for the experts that have no recipe."""

    found: dict[ir.Node, list[Matrix]]
    scheme: Scheme
    recipes: Recipes | None
    used: dict[Matrix, Scheme] = field(default_factory=dict)
    spared: set[Matrix] = field(default_factory=set)
    _packed: dict[Matrix, tuple[ir.Value, ir.Value]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A node's codes and scales are written one after another.
        self._latest = functools.lru_cache(maxsize=len(LAYERS))(lambda recipe: recipe.codes())

    def replace(self, g: Builder, node: ir.Node) -> Replacement | None:
        """Reads the experts' weights as integers."""
        if (stacks := self.found.get(node)) is None:
            return None
        recipes = [recipe for recipe in self._recipes(g.program, node, stacks) if recipe]
        if len(recipes) < len(stacks):
            self.spared.update(stacks)
            return None
        scheme, hidden = recipes[0].scheme, stacks[1].depth
        assert scheme.block
        # Further hidden units, with weights of 0 on both sides.
        added = -hidden % max(scheme.block, quantized_tile(on_gpu=g.program.target.on_gpu))
        paddings = (added * facts.static(facts.shape(stacks[0].stored)[1]) // hidden, 0), (0, added)
        inputs = list(node.inputs[: LOGITS + 1])
        for stack, recipe, padding, (_, slot) in zip(stacks, recipes, paddings, LAYERS):
            if stack not in self._packed:
                self._packed[stack], self.used[stack] = self._pack(g, stack, recipe, *padding), scheme
            (codes, scales), bias = self._packed[stack], optional(node, slot)
            if bias is not None and padding[0]:
                zeros = np.zeros((facts.static(facts.shape(bias)[0]), padding[0]))
                bias = g.Concat(bias, g.constant(zeros, facts.dtype(bias)), axis=1)
            inputs += [codes, g.cast(scales, facts.dtype(stack.stored)), bias]
        layout = {"weights_prepacked": 0} if g.program.target.on_gpu else {"accuracy_level": 4}
        return g.op(
            "ms.QMoE", *inputs, **attributes(node), expert_weight_bits=scheme.bits, block_size=scheme.block, **layout
        )

    def _recipes(self, program: Program, node: ir.Node, stacks: list[Matrix]) -> list[Recipe | None]:
        keys = list(map(recipe_key, stacks)) if self.recipes else []
        if self.recipes and all(key in self.recipes for key in keys):
            return [self.recipes[key] for key in keys]
        schemes = [
            scheme for scheme in expert_schemes(program, node, self.scheme.bits) if scheme.bits == self.scheme.bits
        ]
        wanted = self.scheme.block or USUAL_BLOCK
        scheme = min(schemes, key=lambda scheme: abs((scheme.block or 0) - wanted))
        return [nearest(stack, scheme) for stack in stacks]

    def _pack(
        self, g: Builder, stack: Matrix, recipe: Recipe, extra_rows: int, extra_depth: int
    ) -> tuple[ir.Value, ir.Value]:
        (experts, rows, depth), bits = map(facts.static, facts.shape(stack.stored)), recipe.scheme.bits
        block, name = recipe.scheme.block or depth, stack.stored.name
        blocks = (depth + extra_depth) // block

        def padded(part: np.ndarray, columns: int) -> np.ndarray:
            return np.pad(part.reshape(experts, rows, -1), [(0, 0), (0, extra_rows), (0, columns - part.shape[1])])

        return (
            g.lazy(
                lambda: unsigned(padded(self._latest(recipe).codes, blocks * block), bits),
                ir.DataType.UINT8,
                (experts, rows + extra_rows, blocks * block * bits // 8),
                f"{name}.int{bits}",
            ),
            g.lazy(
                lambda: padded(self._latest(recipe).scales, blocks),
                ir.DataType.from_numpy(np.dtype(recipe.scale_type)),
                (experts, rows + extra_rows, blocks),
                f"{name}.scales",
            ),
        )
