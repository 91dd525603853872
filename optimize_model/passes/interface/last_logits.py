"""Gives a decoder logits for its last position only."""

from __future__ import annotations

import sys
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.nodes import producer
from ...graph.program import Program
from ...storage import subgraphs


def keep_last_logits(program: Program, *, causal: bool, vocabularies: Collection[int | None]) -> None:
    """Cuts a decoder's logits to (batch, 1, vocabulary). `select_rows_early` then saves the work."""
    for index, output in enumerate(program.graph.outputs if causal else ()):
        dims = facts.fact(output).shape or output.shape or ()
        if len(dims) == 3 and (output.name == "logits" or (isinstance(dims[2], int) and dims[2] in vocabularies)):
            if dims[1] == 1:
                program.note("logits-already-last", "the logits cover one position already")
            else:
                _cut_output(program, program.graph, index)
                program.note(
                    "last-logits-padding",
                    "pad batches on the left, so that the last position is a real token; "
                    "onnxruntime-genai pads on the right, and needs --genai instead",
                )
            return
    program.note("no-logits", "--last-token-logits did nothing: no output is a decoder's (batch, length, vocabulary)")


def _cut_output(program: Program, graph: ir.Graph, index: int) -> None:
    whole = graph.outputs[index]
    shape = None if whole.shape is None else ir.Shape([whole.shape[0], 1, whole.shape[2]])
    if (branching := producer(whole, "If")) is not None and not whole.uses() and graph.outputs.count(whole) == 1:
        for branch in subgraphs(branching):
            _cut_output(program, branch, branching.outputs.index(whole))
        whole.shape = shape
        return
    bounds = [program.constants.of_array(np.array([number])) for number in (-1, sys.maxsize, 1)]
    last = ir.Value(name=whole.name, type=whole.type, shape=shape, doc_string=whole.doc_string)
    graph.append(ir.Node("", "Slice", [whole, *bounds], outputs=[last], name="last_token"))
    graph.outputs[index] = last
