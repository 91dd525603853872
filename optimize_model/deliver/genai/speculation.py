"""Speculative decoding: tokens are guessed, from the text so far or by a draft model, and checked in one run."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from ...errors import OptionError
from ...graph.declared import declared_shape
from ...models.decoders import ports_of, speculation_obstacle
from ...models.export import Export
from ...models.roles import read_signature
from ...models.signature import Role
from ...notes import Note

# Shorter matches guess wrongly so often that they slow ordinary chat, and longer runs gain nothing more.
_NGRAMS = {"ngram_size": 5, "max_draft_tokens": 4}
_DRAFTED = {"max_draft_tokens": 4}
_PROMPT_CHUNK = 128  # tokens. GenAI allocates logits for each token of a run, and uses them again for the next chunk.


def check_pair(draft: Export, target: Export) -> None:
    """Raises OptionError unless the one can guess the other's tokens."""
    for export in (draft, target):
        if reason := speculation_obstacle(export.parts[-1].signature):
            raise OptionError(f"--draft does not suit these models: {reason}")
    sizes = [export.parts[-1].signature.with_role(Role.IDS)[0].limit for export in (draft, target)]
    if all(sizes) and sizes[0] != sizes[1]:
        raise OptionError(f"the draft has {sizes[0]} tokens and the model {sizes[1]}; give a draft of the same family")
    ours, theirs = (export.settings.read("tokenizer.json").get("model") for export in (draft, target))
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.get("vocab") != theirs.get("vocab"):
        raise OptionError("the draft has another tokenizer than the model; give a draft of the same family")


def turn_on(content: dict[str, Any], decoder: ir.Model) -> Note:
    """Adds to the contents of genai_config.json."""
    signature = read_signature(decoder)
    logits = next(value for value in decoder.graph.outputs if value.name == ports_of(signature).logits)
    reason = speculation_obstacle(signature)
    if (declared_shape(logits) or ())[1:2] == (1,):
        reason = reason or "the export computes logits for the last token only"
    if content["search"]["num_beams"] > 1:
        reason = reason or "the export's settings ask for beams"
    if reason and "draft" not in content["model"]:
        return Note("not-speculating", f"the folder does not speculate: {reason}")
    if reason:
        raise OptionError(f"--draft does not suit this model: {reason}")
    content["search"]["chunk_size"] = _PROMPT_CHUNK
    if "draft" in content["model"]:
        content["speculative"] = _DRAFTED
        return Note("speculates-by-draft", "the draft model guesses tokens; GenAI then takes neither a batch nor beams")
    content["speculative"] = _NGRAMS
    return Note(
        "speculates-by-ngrams",
        "GenAI guesses tokens from the text so far; for a batch or beams, "
        "call set_speculative_options(ngram_size=0) and set_search_options(chunk_size=0)",
    )
