"""GenAI's token ids and search options, from the settings beside an export."""

from __future__ import annotations

from typing import Any

from ...errors import InputError
from ...models.settings import Settings
from ...notes import Note

# Each with transformers' default, whose type it must have.
_SEARCH = {
    "do_sample": False,
    "length_penalty": 1.0,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
}
# What transformers applies while it generates and GenAI does not: these when set, and those when they are not 1.
_LACKING = (
    *("bad_words_ids", "begin_suppress_tokens", "suppress_tokens", "sequence_bias", "stop_strings"),
    *("forced_bos_token_id", "forced_decoder_ids", "forced_eos_token_id", "max_new_tokens", "min_new_tokens"),
    *("epsilon_cutoff", "eta_cutoff", "min_p", "top_h", "penalty_alpha", "diversity_penalty"),
    *("encoder_no_repeat_ngram_size", "exponential_decay_length_penalty", "watermarking_config"),
)
_LACKING_FACTORS = ("encoder_repetition_penalty", "guidance_scale", "num_beam_groups", "typical_p")


def token_ids(settings: Settings, vocabulary: int) -> dict[str, Any]:
    """The model embeds the padding, so an id outside the vocabulary, such as -1, gives way to the end token."""
    home = str(settings.home)
    if settings.find("config.json", "generation_config.json") is None:
        raise InputError(
            f"{home!r} has no config.json, which names the token that ends a text; "
            "copy it there from the model's repository"
        )
    bos, eos, pad = (
        [token for token in tokens if 0 <= token < vocabulary]
        for tokens in (settings.token_ids("bos"), settings.end_ids(), settings.token_ids("pad"))
    )
    if not eos and settings.get("eos_token_id") is not None:
        raise settings.wrong("eos_token_id", f"one of the model's {vocabulary} tokens")
    if not eos:
        raise InputError(
            f"neither config.json nor generation_config.json in {home!r} has an eos_token_id; "
            "add the id of the token that ends a text"
        )
    return {
        "bos_token_id": (bos or eos)[0],
        "eos_token_id": eos if len(eos) > 1 else eos[0],
        "pad_token_id": (pad or eos)[0],
    }


def search_options(
    settings: Settings, vocabulary: int, refused: dict[str, str] | None = None
) -> tuple[dict[str, Any], list[Note]]:
    """`refused` has the options that GenAI rejects for this folder, each with what it does not go with."""
    search = {key: settings.number(key, default) for key, default in _SEARCH.items()}
    search["early_stopping"] = settings.get("early_stopping") is True
    search["top_k"] = min(search["top_k"], vocabulary)
    if search["do_sample"]:
        refused = {"num_beams": "sampling"} | (refused or {})
    valid = {
        "num_beams": 1 <= search["num_beams"] <= vocabulary // 2,
        "repetition_penalty": search["repetition_penalty"] > 0,
        "temperature": search["temperature"] >= 0,
        "top_p": 0 <= search["top_p"] <= 1,
    }
    reasons = {key: f"does not go with {other}" for key, other in (refused or {}).items()}
    reasons |= {key: "is out of range" for key, is_valid in valid.items() if not is_valid}
    notes = []
    for key, reason in reasons.items():
        if search[key] != _SEARCH[key]:
            text = f"under GenAI, the export's {key} of {search[key]} {reason}; the folder has {_SEARCH[key]}"
            notes.append(Note("setting-rejected", text))
            search[key] = _SEARCH[key]
    lacking = [key for key in _LACKING if settings.get(key)]
    if lacking := lacking + [key for key in _LACKING_FACTORS if settings.get(key, 1) != 1]:
        text = f"GenAI does not apply {', '.join(lacking)} from the export's generation settings"
        notes.append(Note("settings-not-applied", text))
    return search, notes


def short_context(settings: Settings) -> int | None:
    """The length beyond which LongRoPE changes to its long factors."""
    rope = settings.get("rope_scaling") or settings.get("rope_parameters")
    if not isinstance(rope, dict) or "long_factor" not in rope or rope["long_factor"] == rope.get("short_factor"):
        return None
    length = settings.get(key := "original_max_position_embeddings", rope.get(key))
    return length if type(length) is int and length > 1 else None
