"""The output folder while it is a draft. Nothing gets its name until all of it is complete."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from ...config import Config
from ...errors import OptionError, VerificationError
from ...measure.sameness import under_genai
from ...models.decoders import cannot_run, ports_of
from ...models.export import Duty, Export, Part, Source
from ...models.figures import Figures
from ...models.settings import Settings as Neighbours
from ...models.signature import Role, read_signature
from ...models.usage import Usage
from ...notes import Note, warning
from ...passes.rewriting import target_of
from ...progress import Progress
from ...search.candidate import Build
from ...search.verdict import comparison
from ...storage import copy_atomically, is_among, load_model, stage, stored_size, write_atomically
from ...storage.files import writing
from .. import manifest
from ..call import Call
from ..deliverable import Deliverable
from ..folders import weights_of
from ..result import Result
from . import assembly, config
from .export import Graphs, find
from .settings import Settings, read_json

CONFIG, _AUDIO_CONFIG = "genai_config.json", "audio_processor_config.json"
# Configuration, tokenizers, chat templates and licences, and not other copies of the weights.
_COPIED_SUFFIXES, _COPIED_STEMS = (".jinja", ".json", ".md", ".model", ".tiktoken", ".txt"), ("LICENSE", "NOTICE")
_LARGE_BUFFER = 1 << 30  # bytes
_READ_IF_THERE = ("chat_template.jinja", *under_genai.TOKENIZER_FILES)


@contextlib.contextmanager
def drafted(call: Call) -> Iterator[Draft]:
    """In a dry run, the draft is in the system's temporary folder. Raises OptimizeError."""
    assert isinstance(call.source, Path)
    if any(target_of(found).in_browser for found in call.configs.values()):
        raise OptionError("onnxruntime-genai does not run in a browser; give another --target, or leave --genai out")
    output = None if call.dry_run else call.output
    if output is None and not call.dry_run:
        raise OptionError("--genai writes a folder; give an output")
    graphs = find(call.source, output)
    if output and output.exists() and not output.is_dir():
        raise OptionError(f"--genai writes a folder, and {str(output)!r} is a file; give another OUTPUT")
    if output and is_among(output, [graphs.home, *(model.parent for model in graphs.models)]):
        raise OptionError(f"--genai would overwrite the export in {str(output)!r}; give another folder as OUTPUT")
    if call.request.sample_inputs and graphs.encoder:
        raise OptionError("--sample-inputs suits one model, and this export has an encoder too; leave it out")
    # On the output's file system, so that renaming is atomic.
    parent = output and next(place for place in (output, *output.absolute().parents) if place.exists())
    with writing(output):
        scratch = Path(tempfile.mkdtemp(prefix=".optimize-model-", dir=parent))
    try:
        yield Draft(graphs, scratch, call.output)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


class Draft(Deliverable):
    """Its last graph is the decoder."""

    def __init__(self, graphs: Graphs, scratch: Path, output: Path | None) -> None:
        self._graphs, self._settings, self._output = graphs, Settings(graphs.home), output
        self._draft, self._assembled = scratch / "draft", scratch / "assembled"
        self._copied = [path for path in sorted(graphs.home.iterdir()) if _is_copied(path)]
        for name in under_genai.TOKENIZER_FILES:
            read_json(graphs.home / name)
        with writing(output):
            self._draft.mkdir()
        for path in self._copied:
            copy_atomically(path, self._draft / path.name)

        decoder = load_model(graphs.decoder)
        source = self._saved(decoder, graphs.decoder) if assembly.adapt_decoder(decoder) else graphs.decoder
        self._signature = read_signature(decoder)
        self._ports = ports_of(self._signature)
        self._hidden_size = _embedding_width(decoder, self._ports.ids)
        # Faults in the settings should not cost a whole rewrite.
        self._settings.token_ids(self._signature.with_role(Role.IDS)[0].limit or 1 << 31)
        self._settings.search()
        self._files = {Part(source, Duty.STEP if graphs.encoder else Duty.MODEL): (graphs.decoder, config.DECODER)}
        if graphs.encoder and graphs.first_step:
            encoder = load_model(graphs.encoder)
            assembly.add_cross_cache(encoder, load_model(graphs.first_step), len(self._ports.cross))
            part = Part(self._saved(encoder, graphs.encoder), Duty.ENCODER)
            self._files = {part: (graphs.encoder, config.ENCODER)} | self._files
        outputs = {part: output and output / name for part, (_, name) in self._files.items()}
        super().__init__([Export(tuple(self._files), Neighbours((graphs.home,)))], outputs)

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
        return [*self._graphs.models, *weights_of(self._graphs.models), *self._copied]

    @property
    def files_written(self) -> list[Path]:
        """All that may be written."""
        models = [name + ending for _, name in self._files.values() for ending in ("", "_data", ".data")]
        names = [*models, *(path.name for path in self._copied), CONFIG, _AUDIO_CONFIG, manifest.NAME]
        return [self._output / name for name in names] if self._output else []

    def origin(self, part: Part) -> Source:
        return self._files[part][0]

    def plan(self, part: Part, call: Call) -> tuple[Config, Path | None]:
        chosen = call.config_for(self.origin(part))
        if part.duty is Duty.ENCODER:
            chosen = replace(chosen, genai=False, context_length=None)
        else:
            chosen = replace(chosen, context_length=chosen.context_length or self._settings.context_length())
        return chosen, self._draft / self._files[part][1]

    def complete(self, results: Mapping[Build, Result], call: Call, progress: Progress) -> None:
        for build, result in results.items():
            build.written.staged.commit()
            if (origin := self._files[build.original.part][0]) != build.original.part.source:
                result.before = Figures.of(load_model(origin), stored_size(origin))
        builds, result = list(results), list(results.values())[-1]
        result.coded_notes += self._configure(builds)
        if not call.request.verify:
            return
        if any("expanded" in build.verdict.where for build in builds):
            text = "the folder did not run under GenAI: it has operators that only a GPU runs"
            result.coded_notes.append(Note("not-run-under-genai", text))
            return
        progress("generating through onnxruntime-genai")
        self._verify(builds, result)

    def _configure(self, builds: list[Build]) -> Iterator[Note]:
        """Writes GenAI's own files."""
        *encoders, decoder = (load_model(build.path) for build in builds)
        encoder, target = next(iter(encoders), None), builds[-1].original.target
        content = config.genai_config(decoder, encoder, self._ports, self._hidden_size, self._settings, target)
        files = {CONFIG: content}
        if encoder is not None:
            mel_bins = read_signature(encoder).inputs[0].shape[1]
            files[_AUDIO_CONFIG] = config.audio_processor_config(int(mel_bins or 0), self._settings)
        for name, entries in files.items():
            write_atomically(self._draft / name, json.dumps(entries, indent=2).encode() + b"\n")
        if ignored := self._settings.not_applied():
            yield Note(
                "settings-not-applied",
                f"GenAI does not apply {', '.join(ignored)} from the export's generation settings",
            )
        if (size := _buffer_bytes(decoder, content)) > _LARGE_BUFFER:
            yield Note(
                "large-kv-buffer",
                f"GenAI allocates {size / 1e9:.1f} GB of KV buffer for each sequence of the full context; "
                "set max_length when you generate, or pass --context-length",
            )

    def _verify(self, builds: list[Build], result: Result) -> None:
        *encoders, decoder = (build.original.part.path for build in builds)
        wanted, target = comparison(builds[-1].config), builds[-1].original.target
        verdict, doubts = under_genai.check(
            self._draft, decoder, next(iter(encoders), None), self._signature, wanted, target
        )
        result.coded_notes += [warning("genai-tokenizer", text) for text in doubts]
        if verdict.status == "failed":
            result.verification = replace(
                result.verification, status="failed", reason=verdict.reason, where=verdict.where
            )
            if verdict.numbers_differ:
                raise VerificationError(f"results differ under onnxruntime-genai: {verdict.reason}", result)
            raise cannot_run(verdict.reason)
        if verdict.status == "passed":
            text = f"under {verdict.where}: largest difference {verdict.largest_difference:.1e}, and {verdict.reason}"
            result.coded_notes.append(Note("ran-under-genai", text))
        else:
            result.coded_notes.append(
                Note("not-run-under-genai", f"the folder did not run under GenAI: {verdict.reason}")
            )

    def commit(self, results: Mapping[Build, Result]) -> None:
        """A new folder appears at once. An existing one keeps the user's files, and gets the configuration last."""
        output = self._output
        assert output is not None
        drafts = [path for path in self._draft.iterdir() if path.is_file()]
        with writing(output):
            if not output.exists():
                (finished := self._draft.with_name("finished")).mkdir()  # without the hidden folders of the builds
                manifest.renew(finished, [draft.replace(finished / draft.name) for draft in drafts])
                output.absolute().parent.mkdir(parents=True, exist_ok=True)
                os.replace(finished, output)
                return
            written = [output / draft.name for draft in sorted(drafts, key=lambda path: path.name == CONFIG)]
            for path in written:
                if path.is_dir():
                    raise OSError(f"{path.name!r} in it is a directory")
            old_weights = weights_of(written) - weights_of(set(output.glob("*.onnx")) - set(written))
            (output / CONFIG).unlink(missing_ok=True)  # a folder that is half replaced must not load
            for path in written:
                os.replace(self._draft / path.name, path)
            for path in old_weights - {*written, *self.files_read}:
                if path in self.files_written:
                    path.unlink(missing_ok=True)
        manifest.renew(output, written, self.files_read)
        for path in (output / name for name in _READ_IF_THERE):
            if path not in written and path.exists():
                text = f"GenAI will read {str(path)!r}, which is not of this export; delete it unless you put it there"
                list(results.values())[-1].coded_notes.append(warning("foreign-file", text))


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
