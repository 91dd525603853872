"""Checks a table of cases for the rules of `optimize_model.rules`.

A table maps a rule's name to its cases. `fires` is a graph that the rule rewrites, with every operator that is left
at the end; `misses` is one that differs in just what a guard of the rule looks at.
"""

from dataclasses import dataclass

import pytest
from small_graphs import ops, simplified

X = "float[B,S,4] x"
XZ = "float[B,S,4] x, float[B,S,4] z"
END = 9223372036854775807


@dataclass(frozen=True)
class Case:
    inputs: str
    body: str
    left: str | None
    options: dict


def fires(inputs, body, left, **options):
    return Case(inputs, body, left, options)


def misses(inputs, body, **options):
    return Case(inputs, body, None, options)


def each_case(table):
    cases = [(rule, number, case) for rule, listed in table.items() for number, case in enumerate(listed)]
    return pytest.mark.parametrize(("rule", "case"), [pytest.param(r, case, id=f"{r}-{n}") for r, n, case in cases])


def check(rule, case):
    result = simplified(case.inputs, case.body, **case.options)
    if case.left is None:
        assert rule not in result.rules
    else:
        assert rule in result.rules
        assert result.ops == ops(case.left)
        assert rule not in simplified(case.inputs, case.body, disable=[rule], **case.options).rules
