"""Exports the checkpoint that standard input names. Writes one line of JSON for each step, and one for the result."""

import importlib.util
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from ....errors import InputError
from ....models.settings import Settings


def _export(request: dict[str, Any]) -> dict[str, Any]:
    import torch
    import transformers

    if importlib.util.find_spec("transformers.exporters") is None:
        raise InputError(f"transformers {transformers.__version__} has no exporter; install optimize-model[export]")
    from . import flat, multimodal, native, samples

    torch.manual_seed(0)
    torch.fx.config.do_not_emit_stack_traces = True  # They are slow to make, and hold this machine's paths.
    source, folder, layouts = Path(request["source"]), Path(request["folder"]), request["layouts"]
    model = samples.load(source, request["embeds"])
    is_flat = model.can_generate() and layouts[0] == "flat" and flat.suits(model)
    if model.can_generate() and not is_flat and "native" not in layouts:
        raise InputError("it carries more than a KV cache, which only --loader transformers and --genai take")
    left_out = multimodal.modalities(model)
    if "image" in left_out and layouts[0] == "native":
        left_out.remove("image")
        error = native.export(model, folder, _tell, multimodal.ImageCalls(model, source))
    else:
        error = (flat if is_flat else native).export(model, folder, _tell)
    # The oldest files do not name their kind, and GenAI cannot read those.
    is_current = "type" in Settings((source,)).read("tokenizer.json").get("model", {})
    if (source / "tokenizer_config.json").exists() and not is_current:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        if hasattr(tokenizer, "backend_tokenizer"):
            tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    exporter = f"transformers {transformers.__version__}, torch {torch.__version__}"
    return {"difference": error, "exporter": exporter, "left_out": left_out}


def _tell(step: str) -> None:
    _say({"step": step})


def _say(message: dict[str, Any]) -> None:
    print(json.dumps(message), file=_messages, flush=True)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    _messages = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The libraries print.
    asked = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        _say(_export(asked))
    except Exception as error:
        first_line = next(iter(str(error).strip().splitlines()), "")[:300]
        _say({"error": first_line if isinstance(error, InputError) else f"{type(error).__name__}: {first_line}"})
        raise
