"""The families of models. All get the same fusions, which read the graph; they differ in what counts as done."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ..errors import OptionError
from ..fusions.attention.census import Blocks
from ..fusions.census import BlockKind, Tally
from .signature import Kind, Role, Signature


@dataclass(frozen=True)
class Handler:
    name: str
    aliases: str
    needs: tuple[str, ...]
    """A fully optimized model has, for each of these words, an operator with it in its name."""

    def shortfalls(self, census: Mapping[BlockKind, Tally], operators: Collection[str]) -> list[str]:
        """Why a model with these operators is not fully optimized; empty if it is."""
        if left := {kind: tally for kind, tally in census.items() if tally.left}:
            return [
                f"{len(tally.left)} of {tally.fused + len(tally.left)} {kind.plural} left unfused"
                for kind, tally in left.items()
            ]
        missing = [word for word in self.needs if not any(word in name for name in operators)]
        return [f"no fused {word.lower()} operator, which a {self.name} model has" for word in missing]


BERT = Handler(
    "bert",
    "albert beit bert_keras bert_tf clip conformer deberta deit dinov2 distilbert electra modernbert mpnet roberta "
    "sam2 swin tnlr vit wav2vec2 xlm_roberta",
    needs=("Attention", "Norm"),
)
BART = Handler("bart", "marian mbart mt5 pegasus t5 whisper", needs=("Attention", "Norm"))
GPT = Handler(
    "gpt",
    "bloom falcon gemma gemma2 gpt2 gpt2_tf gpt_neo gpt_neox gptj llama mistral opt phi phi3 qwen2 qwen3",
    needs=("Attention", "Norm"),
)
# Some autoencoders are convolutions only.
VAE = Handler("vae", "mmdit unet vae_decoder vae_encoder", needs=("Norm",))
# Recognizers and voices, which may be convolutions only.
SPEECH = Handler("speech", "", needs=())
# No transformer, so there is nothing to miss.
OTHER = Handler("other", "", needs=())

_BY_NAME = {
    name: handler for handler in (BERT, BART, GPT, VAE, SPEECH) for name in (handler.name, *handler.aliases.split())
}


def named(model_type: str) -> Handler | None:
    """The handler of a name or an alias; None for `auto`."""
    name = model_type.lower().replace("-", "_")
    if name != "auto" and name not in _BY_NAME:
        raise OptionError(
            f"unknown model type {model_type!r}; leave --type out, or give bert, bart, gpt, vae or speech"
        )
    return _BY_NAME.get(name)


def detect(signature: Signature, blocks: Blocks, operators: Collection[str]) -> Handler:
    if signature.kind is Kind.LATENT:
        return VAE
    if signature.speaks or signature.kind is Kind.AUDIO:
        return SPEECH
    attends = blocks.left or any("Attention" in name for name in operators)
    only_looks_up = not any(word in name for name in operators for word in ("MatMul", "Gemm", "Conv", "Einsum"))
    if not attends and (signature.kind in (Kind.IMAGE, Kind.OTHER) or only_looks_up):
        return OTHER
    if signature.kind is Kind.ENCODER_DECODER or signature.with_role(Role.CONTEXT, Role.CROSS_PAST):
        return BART
    return GPT if signature.kind in (Kind.DECODER, Kind.WITH_PAST, Kind.MERGED) else BERT


def hint_warnings(blocks: Blocks, num_heads: int | None, hidden_size: int | None) -> list[str]:
    """The graph always wins over the user's figures."""
    warnings = []
    for flag, hint, index in (("--num-heads", num_heads, 0), ("--hidden-size", hidden_size, 1)):
        found = sorted({layout[index] for layout in blocks.heads})
        if hint and found and hint not in found:
            warnings.append(
                f"{flag} is {hint}, but the graph says {' and '.join(map(str, found))}; "
                "the graph wins, so leave the flag out"
            )
    return warnings
