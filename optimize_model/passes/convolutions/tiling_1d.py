"""Chooses the transforms of a 1-D convolution by a cost model, or refuses where the direct form is as fast.

Costs are in multiplications of a large matrix product. They were fitted on two threads with AVX-512.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ...graph.nodes import need
from .transforms import Transforms, fourier, interleaved, pointwise, toom_cook

_POINTS = (0, 1, -1, 0.5, -0.5, 2, -2)
_TILES = (4, 6, 12, 18, 24, 36, 60)  # the GEMM kernels take 6 or 12 rows at once

_READ_COST, _WRITE_COST = 100, 180  # of each sample, for the passes that only move it
_GATHER_COST = 40  # of each element of a tile
_THIN_PRODUCT_COST, _THIN_ELEMENT_COST = 1.4, 30  # a transform is a product with a small matrix, bound by memory
_PACKING_ROWS = 30  # reading and packing a weight takes as long as multiplying so many rows by it
_COLUMNS_PER_PACKING_ROW = 8  # and longer if it is wide
IM2COL_COST = 40  # of each element that the direct form unfolds and packs
_NODES_COST = 3e6  # of calling the additional kernels
_MIN_GAIN = 1.1
_MOST_GROWTH = 4.5  # of the weights in memory
_MOST_ENTRIES = 1 / 50  # in the transforms, as a share of the weight: the file should not grow


class ConvLayer(NamedTuple):
    """The channels are those of one group."""

    groups: int
    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    length: int  # of the result


def cheapest_transforms(layer: ConvLayer) -> Transforms:
    weights = layer.groups * layer.inputs * layer.outputs * layer.taps
    need(layer.stride < layer.taps, "no sample is read twice")
    need(weights * layer.length > _NODES_COST and layer.inputs > 1, "the convolution is small")
    candidates = [
        found
        for found in (_transforms(tile, layer.taps, layer.stride) for tile in _TILES if tile * 16 >= layer.taps)
        if len(found.weight) <= _MOST_GROWTH * layer.taps and sum(m.size for m in found) <= _MOST_ENTRIES * weights
    ]
    need(candidates, "the transforms would be large beside the weight")
    best = min(candidates, key=lambda found: _cost(layer, found))
    direct = weights * layer.length * (1 + IM2COL_COST / layer.outputs)
    need(direct >= _MIN_GAIN * _cost(layer, best), "the direct form is about as fast")
    return best


@functools.lru_cache(maxsize=64)
def _transforms(tile: int, taps: int, stride: int) -> Transforms:
    phases = []
    for phase in range(stride):
        count = len(range(phase, taps, stride))
        if count == 1:
            phases.append(pointwise(tile))
        elif (points := tile + count - 2) <= len(_POINTS):
            phases.append(toom_cook(_POINTS[:points], count))
        else:
            phases.append(fourier(tile, count))
    return interleaved(phases)


def _cost(layer: ConvLayer, transforms: Transforms) -> float:
    tile, points = transforms.output.shape
    tiles = -(-layer.length // (tile * layer.dilation)) * layer.dilation
    reading = _READ_COST * tile * layer.stride + _GATHER_COST * transforms.input.shape[1] + _thin(transforms.input)
    writing = _WRITE_COST * tile + _thin(transforms.output)
    packing = _PACKING_ROWS + layer.outputs / _COLUMNS_PER_PACKING_ROW
    products = points * layer.inputs * layer.outputs * (tiles + packing)
    return _NODES_COST + layer.groups * (products + tiles * (layer.inputs * reading + layer.outputs * writing))


def _thin(matrix: np.ndarray) -> float:
    return _THIN_PRODUCT_COST * matrix.size + _THIN_ELEMENT_COST * sum(matrix.shape)
