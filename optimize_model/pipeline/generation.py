"""What `--genai` adds to the pipeline."""

from __future__ import annotations

from dataclasses import replace

from ..errors import OptionError
from ..graph.program import Program
from ..models.decoders import ports_of
from ..options import FusionOptions
from ..passes import kv_cache as generation
from .actions import Actions

DEFAULT_CONTEXT = 4096


def settled(options: FusionOptions) -> FusionOptions:
    """The options with what --genai implies. GenAI's masks replace the promises about padding."""
    if options.context_length is not None and (options.context_length < 2 or not options.genai):
        raise OptionError("--context-length must be 2 or more" if options.genai else "--context-length needs --genai")
    if not options.genai:
        return options
    if options.remove_padding or options.qordered or options.dynamic_axes:
        raise OptionError("--genai does not go with --remove-padding, --qordered or --dynamic-axes; leave those out")
    return replace(options, float16_io=options.float16, assume_right_padding=False, last_token_logits=False)


def prepare(actions: Actions, program: Program) -> None:
    context = actions.options.context_length or actions.signature.max_length or DEFAULT_CONTEXT
    generation.prepare(program, ports_of(actions.signature), context)


def cut(actions: Actions, program: Program) -> None:
    generation.keep_last_real_token(program, ports_of(actions.signature))
