"""Joins the graphs of a vision-language model into one that the decode loop can feed token ids."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from ..models.settings import Settings
from ..models.signature import Axis, Input, Role, Signature
from ..models.usage import Usage
from .decoding import LoadedGraph
from .feeds import Feeds, token_inputs
from .process import Refused
from .session import Outputs

_IDS = Input("input_ids", Role.IDS, ir.DataType.INT64, (None, None), (Axis.BATCH, Axis.LENGTH))


def image_token(settings: Settings) -> int | None:
    """The token that holds the place of one of an image's features."""
    tokens = (settings.get(key) for key in ("image_token_id", "image_token_index"))
    return next((token for token in tokens if type(token) is int), None)


def only_output(graph: LoadedGraph, value: Any) -> Any:
    """Of a graph with one input. It stays in the runtime's process."""
    return next(iter(graph.run({graph.signature.inputs[0].name: value}, hold=graph.signature.outputs).values()))


def cut_to_lookup(decoder: Signature, model: ir.Model) -> bool:
    """Leaves only a decoder's token embeddings. transformers exports no graph for them, so its users do the same."""
    graph, name = model.graph, token_inputs(decoder, Axis.LENGTH)[0].name
    ids = [value for value in graph.inputs if value.name == name]
    lookups = [node.outputs[0] for node, slot in Usage(model).readers(ids) if node.op_type == "Gather" and slot == 1]
    if not lookups:
        raise Refused("its decoder has no table of token embeddings")
    model.graph = ir.convenience.extract(graph, ids, lookups[:1])
    return True


@dataclass(kw_only=True)
class EmbeddedDecoder(LoadedGraph):
    embedding: LoadedGraph
    decoder: LoadedGraph
    head: LoadedGraph | None
    images: tuple[int, np.ndarray] | None
    """The token that they replace, and each row's features."""

    @classmethod
    def of(
        cls,
        embedding: LoadedGraph,
        decoder: LoadedGraph,
        head: LoadedGraph | None = None,
        images: tuple[int, np.ndarray] | None = None,
    ) -> Self:
        own, ids = decoder.signature, replace(_IDS, limit=embedding.signature.inputs[0].limit)
        signature = replace(
            own,
            inputs=tuple(ids if spec.role is Role.EMBEDDINGS else spec for spec in own.inputs),
            outputs=("logits", *own.cache_outputs) if head else own.outputs,
        )
        return cls(
            decoder.session,
            signature,
            needs_whole_prompt=True,
            embedding=embedding,
            decoder=decoder,
            head=head,
            images=images,
        )

    def run(self, feeds: Feeds, hold: Collection[str] = ()) -> Outputs:
        feeds, own = dict(feeds), self.decoder.signature
        vectors = np.array(only_output(self.embedding, ids := feeds.pop(_IDS.name)))
        if self.images:
            token, features = self.images
            places = (ids == token) & ((ids == token).cumsum(axis=1) <= features.shape[1])
            vectors[places] = features.reshape(-1, vectors.shape[-1])
        outputs = self.decoder.run(feeds | {own.with_role(Role.EMBEDDINGS)[0].name: vectors}, hold=own.outputs)
        return outputs | {"logits": only_output(self.head, next(iter(outputs.values())))} if self.head else outputs
