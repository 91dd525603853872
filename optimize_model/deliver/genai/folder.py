"""The output folder while it is unfinished. Nothing gets its name until all of it is complete."""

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
from ...measure.sameness import Verification, under_genai
from ...models.decoders import cannot_run, ports_of
from ...models.export import Duty, Export, Part, Source
from ...models.figures import Figures
from ...models.roles import read_signature
from ...models.settings import Settings
from ...models.signature import Role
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
from ..loaders import small_files
from ..result import Result
from . import assembly, config, speculation
from .export import Graphs, find
from .settings import search_options, short_context, token_ids

CONFIG, _AUDIO_CONFIG = "genai_config.json", "audio_processor_config.json"
_READ_IF_THERE = ("chat_template.jinja", *under_genai.TOKENIZER_FILES)


@contextlib.contextmanager
def unfinished_folder(call: Call) -> Iterator[GenAIFolder]:
    """In a dry run, the files are in the system's temporary folder. Raises OptimizeError."""
    assert isinstance(call.source, Path)
    if any(target_of(found).in_browser for found in call.configs.values()):
        raise OptionError("onnxruntime-genai does not run in a browser; give another --target, or leave --genai out")
    output = None if call.dry_run else call.output
    if output is None and not call.dry_run:
        raise OptionError("--genai writes a folder; give an output")
    graphs, draft = find(call.source, output), find(call.request.draft, output) if call.request.draft else None
    if output and output.exists() and not output.is_dir():
        raise OptionError(f"--genai writes a folder, and {str(output)!r} is a file; give another OUTPUT")
    for found in filter(None, (graphs, draft)):
        if output and is_among(output, [found.home, *(model.parent for model in found.models)]):
            raise OptionError(f"--genai would overwrite the export in {str(output)!r}; give another folder as OUTPUT")
    if call.request.sample_inputs and (graphs.encoder or draft):
        raise OptionError("--sample-inputs suits one model, and this folder gets two; leave it out")
    # On the output's file system, so that renaming is atomic.
    parent = output and next(place for place in (output, *output.absolute().parents) if place.exists())
    with writing(output):
        scratch = Path(tempfile.mkdtemp(prefix=".optimize-model-", dir=parent))
    try:
        yield GenAIFolder(graphs, draft, scratch, call.output, call.files_given)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


class GenAIFolder(Deliverable):
    """Its last graph is the decoder. Before it may come Whisper's encoder, or a draft model that guesses tokens."""

    def __init__(
        self, graphs: Graphs, draft: Graphs | None, scratch: Path, output: Path | None, given: list[Path]
    ) -> None:
        self._output, self._scratch, self._unfinished = output, scratch, scratch / "unfinished"
        self._settings, self._copied = Settings((graphs.home,)), _copied(graphs.home)
        self._read = [model for found in (graphs, draft) if found for model in found.models]
        self._given = given
        self._files: dict[Part, tuple[Path, str]] = {}
        """For each graph, the user's file and the name in the folder."""
        self._hidden_sizes: dict[str, int | None] = {}
        for name in under_genai.TOKENIZER_FILES:
            self._settings.read(name)
        with writing(output):
            self._unfinished.mkdir()
        for path in self._copied:
            copy_atomically(path, self._unfinished / path.name)

        exports = [
            self._export(found, name) for found, name in ((draft, config.DRAFT), (graphs, config.DECODER)) if found
        ]
        # Faults in the settings should not cost a whole rewrite.
        vocabulary = exports[-1].parts[-1].signature.with_role(Role.IDS)[0].limit or 1 << 31
        token_ids(self._settings, vocabulary)
        search_options(self._settings, vocabulary)
        if draft:
            speculation.check_pair(*exports)
        super().__init__(exports, {part: output and output / name for part, (_, name) in self._files.items()})

    def _export(self, graphs: Graphs, name: str) -> Export:
        decoder = load_model(graphs.decoder)
        source = self._saved(decoder, name) if assembly.adapt_decoder(decoder) else graphs.decoder
        ports = ports_of(read_signature(decoder))
        self._hidden_sizes[name] = config.embedding_width(decoder, ports.ids)
        files = {Part(source, Duty.STEP if graphs.encoder else Duty.MODEL): (graphs.decoder, name)}
        if graphs.encoder and graphs.first_step:
            encoder = load_model(graphs.encoder)
            assembly.add_cross_cache(encoder, load_model(graphs.first_step), len(ports.cross))
            files = {Part(self._saved(encoder, config.ENCODER), Duty.ENCODER): (graphs.encoder, config.ENCODER)} | files
        self._files |= files
        return Export(tuple(files), Settings((graphs.home,)))

    def _saved(self, model: ir.Model, name: str) -> Path:
        """Beside the tokenizer and the preprocessor's settings, as the origin is."""
        with writing(self._output):
            if not (assembled := self._scratch / "assembled").exists():
                shutil.copytree(self._unfinished, assembled)
        with stage(model, path := assembled / name) as staged:
            staged.commit()
        return path

    @property
    def files_read(self) -> list[Path]:
        return [*self._read, *weights_of(self._read), *self._copied]

    @property
    def files_written(self) -> list[Path]:
        """All that may be written."""
        models = [name + ending for _, name in self._files.values() for ending in ("", "_data", ".data")]
        names = [*models, *(path.name for path in self._copied), CONFIG, _AUDIO_CONFIG, manifest.NAME]
        return [self._output / name for name in names] if self._output else []

    def origin(self, part: Part) -> Source:
        return self._files[part][0]

    def plan(self, part: Part, call: Call) -> tuple[Config, Path | None]:
        chosen, name = call.config_for(self.origin(part)), self._files[part][1]
        if name == config.ENCODER:
            return replace(
                chosen, genai=False, context_length=None, kv_cache=None, speculate=False
            ), self._unfinished / name
        settings = next(export.settings for export in self.exports if part in export.parts)
        chosen = replace(
            chosen,
            context_length=chosen.context_length or settings.context_length(),
            short_context=short_context(settings),
            speculate=chosen.speculate and name == config.DECODER,
        )
        if "batch-turns" not in chosen.enable:  # GenAI takes none, and the folder then loads in an older runtime.
            chosen = chosen.amended(disable=["batch-turns"])
        if name == config.DRAFT:  # A wrong guess is taken back, which a window's buffer cannot do.
            chosen = chosen.amended(disable=["window-buffers"], enable=set(chosen.enable) - {"window-buffers"})
        return chosen, self._unfinished / name

    def complete(self, results: Mapping[Build, Result], call: Call, progress: Progress) -> None:
        for build, result in results.items():
            build.written.staged.commit()
            if (origin := self._files[build.original.part][0]) != build.original.part.source:
                result.before = Figures.of(load_model(origin), stored_size(origin))
        builds = {self._files[build.original.part][1]: build for build in results}
        models = {name: load_model(build.path) for name, build in builds.items()}
        decoder = builds[config.DECODER]
        result, target = results[decoder], decoder.original.target
        content, notes = config.genai_config(
            models, self._hidden_sizes, self._settings, target, decoder.config.speculate
        )
        result.coded_notes += notes
        if encoder := models.get(config.ENCODER):
            mel_bins = int(read_signature(encoder).inputs[0].shape[1] or 0)
            self._write(_AUDIO_CONFIG, config.audio_processor_config(mel_bins, self._settings))
        self._write(CONFIG, content)
        if call.request.verify and any("expanded" in build.verdict.where for build in results):
            self._conclude(Verification("skipped", "it has operators that only a GPU runs"), result)
        elif call.request.verify:
            progress("generating through onnxruntime-genai")
            self._verify(builds, content, result)

    def _write(self, name: str, content: config.Json) -> None:
        write_atomically(self._unfinished / name, json.dumps(content, indent=2).encode() + b"\n")

    def _verify(self, builds: Mapping[str, Build], content: config.Json, result: Result) -> None:
        decoder, encoder = builds[config.DECODER], builds.get(config.ENCODER)
        reference = decoder.original.reference(comparison(decoder.config))
        verdict, doubts = under_genai.check(
            self._unfinished, content, reference, encoder.original.part.path if encoder else None
        )
        result.coded_notes += [warning("genai-tokenizer", text) for text in doubts]
        self._conclude(verdict, result)

    def _conclude(self, verdict: Verification, result: Result) -> None:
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
        files = [path for path in self._unfinished.iterdir() if path.is_file()]
        with writing(output):
            if not output.exists():
                (finished := self._unfinished.with_name("finished")).mkdir()  # without the hidden folders of the builds
                manifest.renew(finished, [file.replace(finished / file.name) for file in files])
                output.absolute().parent.mkdir(parents=True, exist_ok=True)
                os.replace(finished, output)
                return
            written = [output / file.name for file in sorted(files, key=lambda path: path.name == CONFIG)]
            for path in written:
                if path.is_dir():
                    raise OSError(f"{path.name!r} in it is a directory")
            old_weights = weights_of(written) - weights_of(set(output.glob("*.onnx")) - set(written))
            (output / CONFIG).unlink(missing_ok=True)  # a folder that is half replaced must not load
            for path in written:
                os.replace(self._unfinished / path.name, path)
            for path in old_weights - {*written, *self.files_read}:
                if path in self.files_written:
                    path.unlink(missing_ok=True)
        manifest.renew(output, written, [*self.files_read, *self._given])
        for path in (output / name for name in _READ_IF_THERE):
            if path not in written and path.exists():
                text = f"GenAI will read {str(path)!r}, which is not of this export; delete it unless you put it there"
                list(results.values())[-1].coded_notes.append(warning("foreign-file", text))


def _copied(home: Path) -> list[Path]:
    return [path for path in small_files(home) if path.parent == home and path.name not in (CONFIG, _AUDIO_CONFIG)]
