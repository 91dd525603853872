"""What an export is used for: which graph reads the data, and whether its graphs then write a text."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

from ...errors import InputError
from ...models.export import Duty, Export, Part
from ...models.settings import Settings
from ...models.signature import CARRIED, Axis, Kind, Role, Signature
from ...runtime.decoding import logits_of
from ...runtime.feeds import fixed_size, token_inputs
from ...runtime.loaded_export import routes_of
from ...runtime.vision_language import image_token

ENCODERS = (Duty.ENCODER, Duty.IMAGE_ENCODER)
_DRIVEN = (Role.IDS, Role.MASK, Role.POSITIONS, Role.CONTEXT, Role.CACHE_BRANCH, Role.AUDIO, Role.IMAGE, *CARRIED)


@dataclass(frozen=True)
class Use:
    reader: Part
    """The graph that the data goes into."""
    parts: tuple[Part, ...]
    """All that run."""
    writes: bool = False
    """Whether it takes the decode loop. Otherwise it is one run of the reader."""
    start: tuple[int | None, ...] = ()
    """The prompt of a decoder that reads an encoder. None stands for a token that the model chooses."""

    @property
    def sees(self) -> bool:
        """Whether it answers a prompt about an image."""
        return self.writes and self.reader.duty is Duty.IMAGE_ENCODER

    @property
    def replies(self) -> bool:
        """Whether it writes about what an encoder has read."""
        return bool(self.start) or self.sees

    @property
    def has_one_answer(self) -> bool:
        """As a translation or a transcript has. A description, like a chat, may go on in many ways that are as good."""
        return bool(self.start)

    @property
    def continues(self) -> bool:
        """Whether the data is the start of the text that is written."""
        return self.writes and not self.replies

    @property
    def takes(self) -> Literal["text", "image", "audio"] | None:
        signature = self.reader.signature
        if signature.speaks:
            return None
        if signature.with_role(Role.IMAGE):
            return "image"
        return "audio" if signature.with_role(Role.AUDIO) else "text" if signature.with_role(Role.IDS) else None

    @property
    def text_axis(self) -> Axis:
        return Axis.SOURCE if self.reader.signature.kind is Kind.ENCODER_DECODER else Axis.LENGTH


def writes_text(signature: Signature) -> bool:
    kinds = (Kind.DECODER, Kind.WITH_PAST, Kind.MERGED, Kind.ENCODER_DECODER)
    return signature.kind in kinds and logits_of(signature) is not None


def reads_an_encoder(signature: Signature) -> bool:
    return bool(signature.with_role(Role.CONTEXT, Role.CROSS_PAST))


def single_run(part: Part) -> Use:
    return Use(part, (part,))


def with_encoder(export: Export) -> Export:
    """A decoder of any name takes the encoder that lies beside it."""
    if export.part(Duty.ENCODER) is None and (path := export.settings.find("encoder_model.onnx")):
        is_needed = any(part.signature.with_role(Role.CONTEXT) for part in export.parts)
        return replace(export, companions=(*export.companions, Part(path, Duty.ENCODER))) if is_needed else export
    return export


def use_of(export: Export) -> Use:
    routes, encoder = routes_of(export), export.part(Duty.ENCODER)
    decoders = tuple(dict.fromkeys(part for route in routes for part in route))
    if routes and all(_can_drive(part.signature) for part in decoders):
        first, start = routes[0].first, _start(export.settings)
        if not reads_an_encoder(first.signature):
            if first.signature.kind is not Kind.ENCODER_DECODER:
                return Use(first, decoders, True)
            if start:
                return Use(first, decoders, True, start)
        elif encoder and start and all(_follows(route.first.signature, encoder.signature) for route in routes):
            return Use(encoder, (encoder, *decoders), True, start)
    return single_run(encoder if encoder in export.parts and encoder else export.parts[0])


def use_on_images(export: Export) -> Use | None:
    """That of a vision-language model. Without images, its decoder may still write text."""
    eye, routes = export.part(Duty.IMAGE_ENCODER), routes_of(export)
    if eye is None or not routes or image_token(export.settings) is None:
        return None
    step, reader = routes[0].step, export.part(Duty.BACKBONE) or routes[0].first
    is_whole = (
        reader.signature.with_role(Role.EMBEDDINGS)
        and (writes_text(reader.signature) or export.part(Duty.HEAD))
        and (export.part(Duty.EMBEDDING) or _can_drive(step.signature))
    )
    others = map(export.part, (Duty.CONNECTOR, Duty.EMBEDDING, Duty.HEAD))
    return Use(eye, tuple(dict.fromkeys([eye, *filter(None, others), reader, step])), True) if is_whole else None


def require_whole_job(export: Export, use: Use) -> None:
    """Text, images and audio cannot feed half of an encoder-decoder."""
    signature = use.reader.signature
    if use.writes or not (reads_an_encoder(signature) or signature.kind is Kind.ENCODER_DECODER):
        return
    if not writes_text(signature) or not _can_drive(signature):
        raise InputError("text, images or audio do not give all of this model's inputs; give --data .npz files")
    if reads_an_encoder(signature) and export.part(Duty.ENCODER) is None:
        needed = "encoder_model.onnx"
    elif not _start(export.settings):
        needed = "a config.json with decoder_start_token_id"
    else:
        needed = "decoder_model.onnx"
    raise InputError(f"this decoder needs {needed} beside it; add that, or give --data .npz files")


def _follows(first_step: Signature, encoder: Signature) -> bool:
    """It takes the encoder's states or, as under GenAI, a cross-attention cache that the encoder computes."""
    caches = first_step.with_role(Role.CROSS_PAST)
    return bool(first_step.with_role(Role.CONTEXT)) or all(encoder.output_for(spec.name) for spec in caches)


def _can_drive(signature: Signature) -> bool:
    return (
        writes_text(signature)
        and bool(token_inputs(signature, Axis.LENGTH))
        and all(spec.role in _DRIVEN for spec in signature.inputs)
        and {fixed_size(signature, Axis.LENGTH), fixed_size(signature, Axis.BATCH)} <= {None, 1}
        and all(spec.present and _grows(spec.shape, spec.axes) for spec in signature.with_role(Role.PAST))
    )


def _grows(shape: tuple[Any, ...], axes: tuple[Axis, ...]) -> bool:
    return any(axis is Axis.PAST and not isinstance(dim, int) for dim, axis in zip(shape, axes))


def _start(settings: Settings) -> tuple[int | None, ...]:
    """As transformers begins a reply: Whisper with its language, task and no timestamps, BART with a forced token."""
    if not (start := settings.token_ids("decoder_start")[:1]):
        return ()
    match settings.get("forced_decoder_ids"), settings.get("task_to_id"):
        case [*pairs], _ if pairs and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            forced = [token if type(token) is int else None for _, token in pairs]
        case _, {"transcribe": int(task)}:
            forced = [None, task]
        case _:
            forced = [*settings.token_ids("forced_bos")]
    return (*start, *forced, *(token for token in settings.token_ids("no_timestamps") if token not in forced))
