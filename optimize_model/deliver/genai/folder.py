"""The output folder while it is a draft. Nothing gets its name until all of it is complete."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from ...errors import OptionError
from ...measure.sameness import Verification, under_genai
from ...models.decoders import ports_of
from ...models.signature import Role, read_signature
from ...models.usage import Usage
from ...options import FusionOptions
from ...pipeline import generation, tradeoffs
from ...storage import copy_atomically, is_among, load_model, stage, write_atomically
from ...storage.files import writing
from ...targets import Target
from .. import folders
from . import assembly, config
from .export import Export, find
from .settings import Settings, read_json

CONFIG, _AUDIO_CONFIG = "genai_config.json", "audio_processor_config.json"
# Configuration, tokenizers, chat templates and licences, and not other copies of the weights.
_COPIED_SUFFIXES, _COPIED_STEMS = (".jinja", ".json", ".md", ".model", ".tiktoken", ".txt"), ("LICENSE", "NOTICE")
_LARGE_BUFFER = 1 << 30  # bytes


@dataclass(frozen=True)
class Part:
    """One model to optimize."""

    origin: Path
    """The user's file."""
    source: Path
    """The same, or what was assembled from it."""
    draft: Path
    options: FusionOptions


@contextlib.contextmanager
def drafted(source: Path, output: Path | None, options: FusionOptions, target: Target) -> Iterator[Folder]:
    """Without `output`, the draft is in the system's temporary folder. Raises OptimizeError."""
    if target.in_browser:
        raise OptionError("onnxruntime-genai does not run in a browser; give another --target, or leave --genai out")
    options, export = generation.settled(options), find(source, output)
    if output and output.exists() and not output.is_dir():
        raise OptionError(f"--genai writes a folder, and {str(output)!r} is a file; give another OUTPUT")
    if output and is_among(output, [export.home, *(model.parent for model in export.models)]):
        raise OptionError(f"--genai would overwrite the export in {str(output)!r}; give another folder as OUTPUT")
    settings = Settings(export.home)
    # On the output's file system, so that renaming is atomic.
    parent = output and next(place for place in (output, *output.absolute().parents) if place.exists())
    with writing(output):
        scratch = Path(tempfile.mkdtemp(prefix=".optimize-model-", dir=parent))
    try:
        yield Folder(export, settings, scratch, output, options, target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


class Folder:
    """Optimize each of the `parts`, the last of which is the decoder. Then `configure`, `verify` and `commit`."""

    def __init__(
        self,
        export: Export,
        settings: Settings,
        scratch: Path,
        output: Path | None,
        options: FusionOptions,
        target: Target,
    ) -> None:
        self._export, self._settings, self._output, self._target = export, settings, output, target
        self._draft, self._assembled = scratch / "draft", scratch / "assembled"
        self.copied = [path for path in sorted(export.home.iterdir()) if _is_copied(path)]
        for name in under_genai.TOKENIZER_FILES:
            read_json(export.home / name)
        with writing(output):
            self._draft.mkdir()
        for path in self.copied:
            copy_atomically(path, self._draft / path.name)

        decoder = load_model(export.decoder)
        source = self._saved(decoder, export.decoder) if assembly.adapt_decoder(decoder) else export.decoder
        self._signature = read_signature(decoder)
        self._ports = ports_of(self._signature)
        self._hidden_size = _embedding_width(decoder, self._ports.ids)
        # Faults in the settings should not cost a whole rewrite.
        settings.token_ids(self._signature.with_role(Role.IDS)[0].limit or 1 << 31)
        settings.search()
        options = replace(options, context_length=options.context_length or settings.context_length())
        self.parts = [Part(export.decoder, source, self._draft / config.DECODER, options)]
        if export.encoder and export.first_step:
            encoder = load_model(export.encoder)
            assembly.add_cross_cache(encoder, load_model(export.first_step), len(self._ports.cross))
            plain = replace(options, genai=False, context_length=None)
            self.parts.insert(
                0, Part(export.encoder, self._saved(encoder, export.encoder), self._draft / config.ENCODER, plain)
            )

    def _saved(self, model: ir.Model, origin: Path) -> Path:
        """Beside the tokenizer and the preprocessor's settings, as the origin is."""
        with writing(self._output):
            if not self._assembled.exists():
                shutil.copytree(self._draft, self._assembled)
        with stage(model, path := self._assembled / origin.name) as staged:
            staged.commit()
        return path

    @property
    def files_read(self) -> list[Path]:
        return [*self._export.models, *folders.weights_of(self._export.models), *self.copied]

    @property
    def files_written(self) -> list[Path]:
        """All that may be written."""
        models = [part.draft.name + ending for part in self.parts for ending in ("", "_data", ".data")]
        names = [*models, *(path.name for path in self.copied), CONFIG, _AUDIO_CONFIG]
        return [self._output / name for name in names] if self._output else []

    def configure(self) -> list[str]:
        """Writes GenAI's own files, and returns notes for the report."""
        *encoders, decoder = (load_model(part.draft) for part in self.parts)
        encoder = next(iter(encoders), None)
        content = config.genai_config(decoder, encoder, self._ports, self._hidden_size, self._settings, self._target)
        files = {CONFIG: content}
        if encoder is not None:
            mel_bins = read_signature(encoder).inputs[0].shape[1]
            files[_AUDIO_CONFIG] = config.audio_processor_config(int(mel_bins or 0), self._settings)
        for name, entries in files.items():
            write_atomically(self._draft / name, json.dumps(entries, indent=2).encode() + b"\n")
        notes = []
        if ignored := self._settings.not_applied():
            notes.append(f"GenAI does not apply {', '.join(ignored)} from the export's generation settings")
        if (size := _buffer_bytes(decoder, content)) > _LARGE_BUFFER:
            notes.append(
                f"GenAI allocates {size / 1e9:.1f} GB of KV buffer for each sequence of the full context; "
                "set max_length when you generate, or pass --context-length"
            )
        return notes

    def verify(self) -> tuple[Verification, list[str]]:
        """Generates through onnxruntime-genai. Returns warnings too."""
        *encoders, decoder = self.parts
        comparison = tradeoffs.comparison(decoder.options, self._target)
        encoder = next((part.source for part in encoders), None)
        return under_genai.check(self._draft, decoder.source, encoder, self._signature, comparison, self._target)

    def commit(self) -> None:
        """A new folder appears at once. An existing one keeps its other files, and gets the configuration last."""
        output = self._output
        assert output is not None
        with writing(output):
            if not output.exists():
                output.absolute().parent.mkdir(parents=True, exist_ok=True)
                os.replace(self._draft, output)
                return
            drafts = sorted(self._draft.iterdir(), key=lambda path: path.name == CONFIG)
            for path in (output / draft.name for draft in drafts):
                if path.is_dir():
                    raise OSError(f"{path.name!r} in it is a directory")
            (output / CONFIG).unlink(missing_ok=True)  # a folder that is half replaced must not load
            for draft in drafts:
                os.replace(draft, output / draft.name)


def _is_copied(path: Path) -> bool:
    wanted = path.suffix.lower() in _COPIED_SUFFIXES or path.name.upper().startswith(_COPIED_STEMS)
    return wanted and path.is_file() and path.name not in (CONFIG, _AUDIO_CONFIG)


def _embedding_width(model: ir.Model, ids: str) -> int | None:
    readers = Usage(model).readers(value for value in model.graph.inputs if value.name == ids)
    tables = (node.inputs[0] for node, slot in readers if node.op_type == "Gather" and slot == 1)
    return next((t.const_value.shape.numpy()[-1] for t in tables if t and t.const_value is not None), None)


def _buffer_bytes(decoder: ir.Model, content: config.Json) -> int:
    sizes, search = content["model"]["decoder"], content["search"]
    name = sizes["inputs"]["past_key_names"] % 0
    itemsize = next(value.dtype.itemsize for value in decoder.graph.inputs if value.name == name and value.dtype)
    per_token = 2 * sizes["num_hidden_layers"] * sizes["num_key_value_heads"] * sizes["head_size"] * itemsize
    return int(per_token * search["max_length"]) if search["past_present_share_buffer"] else 0
