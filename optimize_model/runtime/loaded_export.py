"""An export's graphs, run together as their user runs them: the originals, or files that stand in for some of them."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ..models.export import Duty, Export, Part, Source
from ..models.roles import read_signature
from ..models.signature import Axis, Role, Signature
from ..storage import load_model
from ..targets import CPU, Target
from .decoding import Decoding, LoadedGraph
from .feeds import Feeds
from .noise import fix_noise
from .session import Outputs, Session
from .vision_language import EmbeddedDecoder, cut_to_lookup, image_token, only_output

Files = Mapping[Part, Source]
_MOST_SEEN_BYTES = 1 << 28


class Route(NamedTuple):
    """The graphs that write a text. A folder may offer two routes, of which its user's loader picks one."""

    first: Part
    step: Part


class Encoded(NamedTuple):
    feeds: Feeds
    outputs: Outputs
    """Empty where the encoder is no graph of its own."""


def routes_of(export: Export) -> list[Route]:
    first, step = export.part(Duty.FIRST_STEP), export.part(Duty.STEP)
    whole = export.part(Duty.MERGED, Duty.MODEL)
    routes = [Route(whole, whole)] if whole else []
    if start := first or (whole if step else None) or step:
        routes.append(Route(start, step or start))
    return routes


class LoadedExport:
    """Loads each graph when it is first needed. Raises Refused or RuntimeMissing."""

    def __init__(
        self,
        export: Export,
        files: Files | None = None,
        target: Target = CPU,
        seen: dict[bytes, Outputs] | None = None,
        **settings: Any,
    ) -> None:
        """`seen` keeps the image encoder's outputs, which are most of a job's work, for the next time."""
        self._seen = seen
        self._export, self._files, self._target, self._settings = export, files or {}, target, settings
        self._graphs: dict[Part, LoadedGraph] = {}

    @property
    def milliseconds(self) -> float:
        return sum(graph.milliseconds for graph in self._graphs.values())

    @property
    def routes(self) -> list[Route]:
        """Those on which a file stands in, or else the first."""
        routes = routes_of(self._export)
        return [route for route in routes if not self._files.keys().isdisjoint(route)] or routes[:1]

    def route_with(self, part: Part) -> Route:
        return next((route for route in routes_of(self._export) if part in route), self.routes[0])

    def graph(self, part: Part) -> LoadedGraph:
        if part not in self._graphs:
            source, signature = self._files.get(part, part.source), part.signature
            session = Session(source, self._target, [fix_noise] if signature.random else [], **self._settings)
            # Roles show best in the original, so a file is read only if its ports have other names.
            ports = {spec.name for spec in signature.inputs}, set(signature.outputs)
            if part in self._files and ports != (set(session.inputs), set(session.outputs)):
                signature = read_signature(load_model(source))
            self._graphs[part] = LoadedGraph(session, signature)
        return self._graphs[part]

    def encode(self, feeds: Feeds) -> Encoded:
        if not feeds or (part := self._export.part(Duty.ENCODER, Duty.IMAGE_ENCODER)) is None:
            return Encoded(feeds, {})
        if part.duty is Duty.IMAGE_ENCODER and self._seen is not None:
            key = hashlib.sha256(pickle.dumps(feeds)).digest()
            outputs = self._seen.get(key) or {name: np.asarray(x) for name, x in self._run(part, feeds).items()}
            if sum(x.nbytes for known in self._seen.values() for x in known.values()) < _MOST_SEEN_BYTES:
                self._seen[key] = outputs
        else:
            outputs = self._run(part, feeds)
        if connector := self._export.part(Duty.CONNECTOR):
            outputs = {"features": only_output(self.graph(connector), next(iter(outputs.values())))}
        return Encoded(feeds, outputs)

    def _run(self, part: Part, feeds: Feeds) -> Outputs:
        encoder = self.graph(part)
        taken = {name: value for name, value in feeds.items() if name in encoder.session.inputs}
        return encoder.run(taken, hold=encoder.signature.outputs)

    def decoding(self, route: Route, encoded: Encoded, capacity: int) -> Decoding:
        """For texts of up to `capacity` tokens."""
        step = self.graph(route.step)
        if not encoded.outputs:
            return Decoding(self.graph(route.first), step, encoded.feeds, capacity)
        if (part := self._export.part(Duty.ENCODER)) is None:
            return self._about_images(route, np.asarray(next(iter(encoded.outputs.values()))), capacity)
        encoder = self.graph(part).signature
        # GenAI's Whisper encoder computes the cross-attention cache, which leaves a first step nothing to do.
        outputs = {spec.name: encoder.output_for(spec.name) for spec in step.signature.with_role(Role.CROSS_PAST)}
        cross = {name: encoded.outputs[output] for name, output in outputs.items() if output}
        first = step if cross else self.graph(route.first)
        given = _from_encoder(first.signature, encoder, encoded) | _from_encoder(step.signature, encoder, encoded)
        return Decoding(first, step, given | cross, capacity)

    def _about_images(self, route: Route, features: np.ndarray, capacity: int) -> Decoding:
        export, step = self._export, self.graph(route.step)
        token, head = image_token(export.settings), export.part(Duty.HEAD)
        assert token is not None
        reader = self.graph(export.part(Duty.BACKBONE) or route.first)
        first = EmbeddedDecoder.of(self._embedding, reader, self.graph(head) if head else None, (token, features))
        takes_ids = step.signature.with_role(Role.IDS)
        return Decoding(first, step if takes_ids else EmbeddedDecoder.of(self._embedding, step), capacity=capacity)

    @cached_property
    def _embedding(self) -> LoadedGraph:
        if part := self._export.part(Duty.EMBEDDING):
            return self.graph(part)
        step = routes_of(self._export)[0].step
        session = Session(step.source, edits=[partial(cut_to_lookup, step.signature)])
        ids = tuple(spec for spec in step.signature.inputs if spec.name in session.inputs)
        return LoadedGraph(session, replace(step.signature, inputs=ids, outputs=tuple(session.outputs)))


def _from_encoder(decoder: Signature, encoder: Signature, encoded: Encoded) -> Feeds:
    states = next(iter(encoded.outputs.values()))
    given = {spec.name: states for spec in decoder.with_role(Role.CONTEXT)}
    masks = (encoded.feeds[name] for name in encoder.mask_inputs)
    # A mask of audio frames is longer than the states.
    if (mask := next((mask for mask in masks if mask.shape == states.shape[:2]), None)) is not None:
        given |= {spec.name: mask for spec in decoder.with_role(Role.MASK) if spec.axes[-1] is Axis.SOURCE}
    return given
