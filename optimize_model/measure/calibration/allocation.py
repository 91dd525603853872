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
# Without --max-loss: for int8, 1% less loss is worth this many percent more cost; int4 has a mean size.
_CAUTION, _INT4_BITS = 0.15, 5.25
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
    bits: int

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
        costs = [sum(cost(weight, choice) for weight, choice in cheapest.items())]
        losses = [sum(weight.loss(choice) for weight, choice in cheapest.items())]
        for upgrade in upgrades:
            costs.append(costs[-1] + upgrade.cost)
            losses.append(max(losses[-1] - upgrade.gain, 0))
        losses[-1] = 0
        return cls(cheapest, upgrades, costs, losses, bits)

    def choices(self, level: int) -> dict[Weight, Choice]:
        return self.cheapest | {upgrade.weight: upgrade.choice for upgrade in self.upgrades[:level]}

    def balanced(self, negligible: float) -> int:
        """The level that a user gets who states no bound. No speed is given up for less than a `negligible` loss."""
        if self.bits == 8:
            scores = [
                math.log(cost) + _CAUTION * math.log(loss + negligible) for cost, loss in zip(self.costs, self.losses)
            ]
            return scores.index(min(scores))
        chosen = dict(self.cheapest)
        spare = sum(weight.size * (_INT4_BITS / 8 - _bytes(weight, choice)) for weight, choice in chosen.items())
        for level, (weight, choice, *_) in enumerate(self.upgrades):
            spare -= weight.size * (_bytes(weight, choice) - _bytes(weight, chosen[weight]))
            chosen[weight] = choice
            if spare < 0 or self.losses[level] < negligible:
                return level
        return len(self.upgrades)


def _bytes(weight: Weight, choice: Choice) -> float:
    return choice.scheme.bytes_a_weight * _padding(weight, choice) if choice.scheme else 4


def _padding(weight: Weight, choice: Choice) -> float:
    """The last block is stored and multiplied whole."""
    depth, block = weight.matrices[0].depth, (choice.scheme and choice.scheme.block) or 1
    return math.ceil(depth / block) * block / depth


def _worth(upgrade: _Upgrade) -> float:
    return upgrade.gain / max(upgrade.cost, 1e-9)
