"""Turns a name on the hub, a checkpoint, or an export with files to spare, into a folder with what one loader needs."""

from __future__ import annotations

import contextlib
import glob
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from ..errors import InputError, OptimizeError, OptionError
from ..models.export import COMPONENTS, Part
from ..models.settings import Settings
from ..models.signature import Role
from ..progress import Progress
from ..storage import is_among, side_files
from .call import Call
from .checkpoints import exporting, hub
from .checkpoints.merging import merge
from .folders import has_models
from .loaders import LOADERS, SMALL_FILES, Loader, embeds, module_folders, reranks, small_files
from .report import Origin, is_report
from .result import Outcome


@contextlib.contextmanager
def prepared(call: Call, progress: Progress) -> Iterator[tuple[Call, Origin | None]]:
    """The same call on a temporary folder of links, unless the source is ready as it is."""
    source, name = call.source, hub.name_in(call.source)
    if isinstance(source, Path) and name is None:
        hub.refuse_bare_name(source)
    is_checkpoint = isinstance(source, Path) and exporting.has_weights(source) and not has_models(source, call.output)
    if name is None and not is_checkpoint and call.loader in (None, "genai"):
        yield call, None
        return
    if not call.is_folder or not isinstance(source, Path):
        raise OptionError("--loader chooses among the files of a folder; give one as INPUT")
    if call.output and (
        call.output.suffix.lower() == ".onnx" or call.output.is_file() or is_among(call.output, [source])
    ):
        raise OptionError(f"this INPUT needs a folder of its own as OUTPUT, and not {str(call.output)!r}")
    if call.report and is_among(call.report, source.rglob("*")) and not is_report(call.report):
        raise OptionError(f"--report would overwrite {str(call.report)!r}; give it a .json file of its own")
    with tempfile.TemporaryDirectory(prefix="optimize-model-") as scratch:
        exported, staged = Path(scratch, "exported"), Path(scratch, "staged")
        if name is None:
            home, origin, loader = source, Origin(str(source)), _loader_for(call, source)
            graphs = loader.graphs_in(home)
            if not graphs and not exporting.has_weights(home):
                raise InputError(f"{origin.name!r} holds no graphs that {loader.name} loads; choose another --loader")
        else:
            home, origin, loader, graphs = _downloaded(name, call, progress)
        if not graphs:
            origin, graphs = _exported(origin, home, exported, loader, progress)
        _stage(staged, home, graphs, loader)
        if (tokenizer := exported / "tokenizer.json").exists():
            (staged / tokenizer.name).unlink(missing_ok=True)
            (staged / tokenizer.name).symlink_to(tokenizer)
        try:
            yield replace(call, source=staged), origin
        except OptimizeError as error:
            error.args = (str(error).replace(str(staged), origin.name),)
            raise


def renamed(outcomes: list[Outcome], staged: object, origin: Origin | None) -> list[Outcome]:
    """With the name that the user gave, in place of the temporary folder's."""
    if origin is None:
        return outcomes
    for error in (outcome.error for outcome in outcomes if outcome.error):
        error.args = (str(error).replace(str(staged), origin.name),)
    return [replace(outcome, input=outcome.input.replace(str(staged), origin.name)) for outcome in outcomes]


def _loader_for(call: Call, home: Path) -> Loader:
    if call.loader:
        return LOADERS[call.loader]
    if call.writes_genai_folder:
        return LOADERS["genai"]
    if call.is_for_browser:
        return LOADERS["transformers.js"]
    if embeds(home) or reranks(home):
        return LOADERS["sentence-transformers"]
    # Optimum generates, which ExportedModel does not. But it is held to transformers 4, and knows no later model,
    # nor a decoder that is shown images.
    config = Settings((home,)).read("config.json")
    is_known = str(config.get("transformers_version", "4")).startswith(("3", "4")) and "vision_config" not in config
    return replace(LOADERS["optimum"], layouts=("flat", "native") if is_known else ("native",))


def _downloaded(name: str, call: Call, progress: Progress) -> tuple[Path, Origin, Loader, list[Path]]:
    """The repository's own float32 graphs if the loader takes them, and otherwise its weights."""
    identifier, _, revision = name.partition("@")
    progress(f"downloading {identifier}")
    repository = hub.Repository(identifier, revision or None)
    home = repository.download(SMALL_FILES, top_only=True)
    origin, loader = Origin(f"hf://{identifier}", repository.revision), _loader_for(call, home)
    if modules := module_folders(home):
        repository.download(f"{glob.escape(module)}/*" for module in modules)
    for names in loader.choices(home):
        repository.download(glob.escape(name) + ending for name in names for ending in ("", "_data*", ".data"))
        if graphs := loader.graphs_in(home):
            if _are_usable(graphs, home, loader):
                return home, origin, loader, graphs
            break
    if (home / "config.json").is_file():
        exporting.require_exporter(origin.name)  # before the large download
        for pattern in exporting.WEIGHTS:
            if exporting.has_weights(repository.download([pattern], top_only=True)):
                return home, origin, loader, []
    raise InputError(
        f"{origin.name} holds neither a transformers checkpoint nor float32 graphs that {loader.name} loads; "
        "download the ONNX file that you want, and give that"
    )


def _are_usable(graphs: list[Path], home: Path, loader: Loader) -> bool:
    signatures = [Part(graph).signature for graph in graphs]
    if loader.name == "genai" and not any(signature.with_role(Role.PAST) for signature in signatures):
        return False
    if embeds(home) and not all("last_hidden_state" in signature.outputs for signature in signatures):
        return False
    return all(signature.precision == ir.DataType.FLOAT for signature in signatures)


def _exported(
    origin: Origin, home: Path, folder: Path, loader: Loader, progress: Progress
) -> tuple[Origin, list[Path]]:
    exporting.require_exporter(origin.name)
    folder.mkdir()
    tell = progress.about(f"exporting {origin.name}")
    tell("loading it")
    wants_states = embeds(home) or (loader.name == "sentence-transformers" and not _classifies(home))
    found = exporting.export(origin.name, home, folder, loader.layouts, wants_states, tell)
    first, step = folder / "decoder_model.onnx", folder / "decoder_with_past_model.onnx"
    if step.exists() and loader.name != "genai":
        merge(first, step, folder / "decoder_model_merged.onnx")
    if not (graphs := loader.graphs_in(folder)):
        raise InputError(f"{loader.name} does not load a model like {origin.name}; choose another --loader")
    return replace(origin, **found), graphs


def _classifies(home: Path) -> bool:
    return "ForSequenceClassification" in str(Settings((home,)).get("architectures"))


def _stage(staged: Path, home: Path, graphs: list[Path], loader: Loader) -> None:
    links = {path.relative_to(home): path for path in small_files(home)}
    place = graphs[0].parent
    if "native" in loader.layouts and (place / COMPONENTS).exists():
        links[Path(COMPONENTS)] = place / COMPONENTS
    copied: set[Path] = set()
    for graph in graphs:
        files = [graph, *side_files(graph)]
        links |= {loader.subfolder / path.relative_to(place): path for path in files}
        # A model may not read weights outside its own folder, and the hub's cache scatters them.
        copied |= set(files) if len({path.resolve().parent for path in files}) > 1 else set()
    for name, path in links.items():
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        if path in copied:
            shutil.copyfile(path, staged / name)
        else:
            (staged / name).symlink_to(path.absolute())
