"""Writes a model to a hidden folder and renames it into place, so that graph and weights always match."""

import contextlib
import itertools
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from ..errors import InputError
from . import limits, wire
from .files import entry, flush_to_disk, is_among, scratch_folder, writing
from .loading import SOURCE_KEY, load_model
from .parsing import side_files
from .weights import fingerprint, span_of
from .writing import Borrowed, Serialized, write_pieces


@contextlib.contextmanager
def stage(
    model: ir.Model,
    destination: Path | None,
    *,
    external_data: bool | str = False,
    keep: Iterable[Path] = (),
    borrowed: Borrowed | None = None,
) -> Iterator["Staged"]:
    """Writes the model beside `destination`, or in the system's temporary folder. Only `commit` makes it last.

    `external_data` forces a data file; a string is also the suffix of its name. It never takes the name of the
    input, of a file that another model needs, or of one to `keep`. A model with `borrowed` weights loads only
    once it is committed, beside their file.
    """
    with scratch_folder(destination) as folder:
        with writing(destination):
            staged = Staged(Serialized(model, borrowed), model.meta.get(SOURCE_KEY), folder, destination, list(keep))
            staged.write(external_data)
        yield staged


def stored_weights(path: Path) -> Borrowed:
    """The weights in the data files beside a model, which another model in that folder may refer to."""
    tensors = (value.const_value for value in load_model(path).graph.initializers.values())
    spans = ((tensor, span) for tensor in tensors if tensor is not None and (span := span_of(tensor)))
    names = {file.resolve(): file.name for file in side_files(path) if file.parent == path.parent}
    return {
        fingerprint(tensor): (names[file], span.start)
        for tensor, span in spans
        if (file := span.file.path.resolve()) in names
    }


class Staged:
    """A model that is complete on disk. `path` can be loaded, and follows the model when it is committed."""

    def __init__(
        self, serialized: Serialized, source: Path | None, folder: Path, destination: Path | None, keep: list[Path]
    ) -> None:
        self.path = folder / "model.onnx"
        self._destination = destination
        self._source = source
        self._keep = [*keep, *filter(None, [self._source])]
        self._serialized = serialized
        self._side: Path | None = None
        self._ending = "_data"
        self.size = 0

    def write(self, external_data: bool | str) -> None:
        serialized = self._serialized
        graph = serialized.single_file()
        if serialized.has_weights and (external_data or wire.size_of(graph) > limits.MAX_SINGLE_FILE_BYTES):
            self._ending = external_data if isinstance(external_data, str) else self._ending
            self._side = self.path.with_name(self._choose_side_name())
            graph = serialized.graph_file(self._side.name)
            write_pieces(self._side, serialized.side_file)
            self.size += wire.size_of(serialized.side_file)
        write_pieces(self.path, graph)
        self.size += wire.size_of(graph)

    def to_proto(self) -> onnx.ModelProto:
        """The model with all its weights in memory."""
        return onnx.load(self.path, format="protobuf")

    def commit(self) -> None:
        """Renames the model into place. Interrupted at any point, it leaves the old model or the new one."""
        destination = self._destination
        if destination is None or self.path == destination:
            raise ValueError("this model has no destination, or is there already")
        with writing(destination):
            old_sides = _named_by(destination)
            # A neighbour that used the usual name may have been replaced since.
            if self._side is not None and (name := self._choose_side_name()) != self._side.name:
                self._side = self._side.rename(self._side.with_name(name))
                self.path.unlink()
                write_pieces(self.path, self._serialized.graph_file(name))
            if destination.exists():  # only then could a power cut lose something
                for file in filter(None, (self.path, self._side)):
                    flush_to_disk(file)
            if self._side is None:
                os.replace(self.path, destination)
            elif (side := destination.with_name(self._side.name)).is_file() and destination.exists():
                self._commit_over_weights(self._side, side, destination)
            else:
                _move_pair(self._side, side, self.path, destination)
        self.path = destination
        self._remove_stale(old_sides)

    def _remove_stale(self, old_sides: list[Path]) -> None:
        """Data files that were named after the replaced model are deleted with it."""
        in_use = [self.path, *side_files(self.path)] if old_sides else []
        for old in old_sides:
            with contextlib.suppress(OSError):
                named_after_model = old.parent == self.path.parent and old.name.startswith(self.path.name)
                if named_after_model and not any(map(old.samefile, in_use)) and not self._used_by_another_model(old):
                    old.unlink()

    def _commit_over_weights(self, staged_side: Path, side: Path, destination: Path) -> None:
        """Two files cannot be replaced at once, so a complete model with a temporary data file bridges the gap.

        That file is a copy: onnx refuses to load external data that is a link, hard or symbolic.
        """
        bridge = side.with_name(f"{side.name}.{secrets.token_hex(4)}")
        bridge_side, bridge_graph = staged_side.with_name("bridge.data"), staged_side.with_name("bridge.onnx")
        shutil.copyfile(staged_side, bridge_side)
        write_pieces(bridge_graph, self._serialized.graph_file(bridge.name))
        flush_to_disk(bridge_side)
        flush_to_disk(bridge_graph)
        _move_pair(bridge_side, bridge, bridge_graph, destination)
        # The new model is in place, so a failure from here on is no failure to write it.
        with contextlib.suppress(OSError):
            os.replace(staged_side, side)
            os.replace(self.path, destination)
            bridge.unlink()

    def _choose_side_name(self) -> str:
        if self._destination is None:
            return f"{self.path.name}{self._ending}"
        # The name is stored in the graph, which takes UTF-8 only.
        usual = f"{self._destination.name}{self._ending}".encode(errors="replace").decode()
        names = itertools.chain([usual], (f"{usual}_{number}" for number in itertools.count(1)))
        return next(name for name in names if not self._used_by_another_model(self._destination.with_name(name)))

    def _used_by_another_model(self, side: Path) -> bool:
        """Whether the input or a neighbour needs this file, as a renamed or copied graph does."""
        if self._destination is None or not side.exists():
            return False
        if is_among(side, self._keep):
            return True
        models = {entry(path) for path in (*side.parent.glob("*.onnx"), self._source) if path is not None}
        models.discard(entry(self._destination))
        return any(
            entry(side) in (entry(used), Path(os.path.realpath(used))) for model in models for used in _named_by(model)
        )


def _move_pair(side: Path, side_target: Path, graph: Path, graph_target: Path) -> None:
    """Weights first, under a name that no graph uses; they are removed if the graph cannot be installed."""
    try:
        os.replace(side, side_target)
        os.replace(graph, graph_target)
    except BaseException:
        if graph.exists() and not side.exists():
            side_target.unlink()
        raise


def _named_by(model: Path) -> list[Path]:
    try:
        return side_files(model)
    except InputError:
        return []
