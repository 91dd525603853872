"""Orders the choices of all weights from the cheapest model to the most accurate one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from .layers import Choice, Weight


class _Aim(NamedTuple):
    """What a weight costs: its share of the arithmetic, and its bytes, which decide a decode step's time too."""

    time: float
    size: float


_AIMS = {8: _Aim(time=1.0, size=0.1), 4: _Aim(time=0.15, size=1.0)}
# Without --max-loss, int8 pays this many percent more cost for 1% less loss,
_CAUTION = 0.2
# and int4 fills the size of llama.cpp's Q4_K_M. These are about its bits for a weight and for a table: where the rows
# are whole super-blocks, and where it falls back on larger forms.
_SUPER_BLOCK, _Q4_K_M = 256, {True: (4.75, 6.5), False: (5.6, 8.4)}
_FLOAT = Choice(None, 1.0, {})


class _Upgrade(NamedTuple):
    weight: Weight
    choice: Choice
    cost: float
    gain: float


@dataclass(frozen=True)
class Allocation:
    """Level 0 takes every weight's cheapest choice. Each level above makes the upgrade that gains most for its cost."""

    cheapest: dict[Weight, Choice]
    upgrades: list[_Upgrade]
    costs: list[float]
    losses: list[float]
    """As estimated, for each level."""
    fitting: int | None
    """For int4, the highest level within its usual size."""

    @classmethod
    def of(cls, weights: list[Weight], bits: int) -> Allocation:
        aim, multiplied = _AIMS[bits], [weight for weight in weights if weight.rows]
        usual_rows = sum(w.rows * w.size for w in multiplied) / sum(w.size for w in multiplied) if multiplied else 1

        def cost(weight: Weight, choice: Choice) -> float:
            time = choice.time * _padding(weight, choice) * weight.rows / usual_rows
            return weight.size * (aim.time * time + aim.size * _bytes(weight, choice))

        cheapest, upgrades = {}, []
        for weight in weights:
            points = sorted(
                ((cost(weight, c), weight.loss(c), c) for c in (*weight.choices, _FLOAT)), key=lambda p: p[:2]
            )
            paid, lost, cheapest[weight] = points[0]
            while better := [_Upgrade(weight, c, more - paid, lost - loss) for more, loss, c in points if loss < lost]:
                upgrades.append(best := max(better, key=_worth))
                paid, lost = cost(weight, best.choice), weight.loss(best.choice)
        upgrades.sort(key=_worth, reverse=True)
        fitting = None
        if bits == 4:
            first, others = _fitting_first(cheapest, upgrades)
            upgrades, fitting = first + others, len(first)
        costs = [sum(cost(weight, choice) for weight, choice in cheapest.items())]
        losses = [sum(weight.loss(choice) for weight, choice in cheapest.items())]
        for upgrade in upgrades:
            costs.append(costs[-1] + upgrade.cost)
            losses.append(max(losses[-1] - upgrade.gain, 0))
        losses[-1] = 0
        return cls(cheapest, upgrades, costs, losses, fitting)

    def choices(self, level: int) -> dict[Weight, Choice]:
        return self.cheapest | {upgrade.weight: upgrade.choice for upgrade in self.upgrades[:level]}

    def balanced(self, negligible: float) -> int:
        """The level that a user gets who states no bound. No speed is given up for less than a `negligible` loss."""
        if self.fitting is None:
            scores = [
                math.log(cost) + _CAUTION * math.log(loss + negligible) for cost, loss in zip(self.costs, self.losses)
            ]
            return scores.index(min(scores))
        return next((level for level in range(self.fitting) if self.losses[level] < negligible), self.fitting)


def _fitting_first(cheapest: dict[Weight, Choice], upgrades: list[_Upgrade]) -> tuple[list[_Upgrade], list[_Upgrade]]:
    """Those that fill int4's usual size, and the others. One that is too large does not hold up smaller ones."""
    chosen, fitting, others = dict(cheapest), list[_Upgrade](), list[_Upgrade]()
    spare = sum(weight.size * (_usual_bytes(weight) - _bytes(weight, choice)) for weight, choice in chosen.items())
    for upgrade in upgrades:
        weight, choice, *_ = upgrade
        if (
            weight in chosen
            and (more := weight.size * (_bytes(weight, choice) - _bytes(weight, chosen[weight]))) <= spare
        ):
            chosen[weight], spare = choice, spare - more
            fitting.append(upgrade)
        else:
            chosen.pop(weight, None)
            others.append(upgrade)
    return fitting, others


def _bytes(weight: Weight, choice: Choice) -> float:
    return choice.scheme.bytes_a_weight * _padding(weight, choice) if choice.scheme else 4


def _usual_bytes(weight: Weight) -> float:
    return _Q4_K_M[weight.matrices[0].depth % _SUPER_BLOCK == 0][bool(weight.lookups and weight.products)] / 8


def _padding(weight: Weight, choice: Choice) -> float:
    """The last block is stored and multiplied whole."""
    depth, block = weight.matrices[0].depth, (choice.scheme and choice.scheme.block) or 1
    return math.ceil(depth / block) * block / depth


def _worth(upgrade: _Upgrade) -> float:
    return upgrade.gain / max(upgrade.cost, 1e-9)
