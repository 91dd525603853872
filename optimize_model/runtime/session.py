"""A silent ONNX Runtime session for a target. The runtime itself lives in another process."""

import contextlib
import functools
import itertools
import os
import re
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir

from ..errors import InputError
from ..storage import by_reference, load_model, stage, stored_size
from ..targets import CPU, Target
from ..targets.operators.expansion import KernelLimit
from ..targets.releases import OLDEST, Version
from .expansion import expand
from .feeds import Feeds, Sample
from .process import Process, Refused, RuntimeMissing, process
from .worker import CUDA

Outputs = dict[str, Any]
Edit = Callable[[ir.Model], object]
"""Changes a copy of the model before it is loaded, and returns whether it did."""

RUN_LIMIT_SECONDS = 300.0
"""A run is stopped after this long: a generated input may keep a Loop from ever ending."""
LOAD_LIMIT_SECONDS = 30.0
"""Loading is stopped after this long, and `_LOAD_SECONDS_PER_BYTE` more for the weights."""
_LOAD_SECONDS_PER_BYTE = 0.2e-6
MAPPED_FROM_BYTES = 1 << 28
_MAPS_FOR_BYTES = Version(1, 23)  # is told where the external data of a model in memory lies
_keys = itertools.count()


class Held:
    """An output that stays in the runtime's process. Sending a KV cache back and forth costs more than a step."""

    def __init__(self, host: Process, key: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._host, self.key, self.shape, self.dtype = host, key, shape, dtype
        weakref.finalize(self, host.dropped.append, key)

    @functools.cached_property
    def _array(self) -> np.ndarray:
        return self._host.request("fetch", self.key, limit=RUN_LIMIT_SECONDS)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return self._array.astype(dtype or self.dtype, copy=bool(copy))


class Session:
    """A loaded model. `settings` are `optimized`, `in_file_order` and `threads`. Raises Refused or RuntimeMissing."""

    def __init__(
        self, model: Path | onnx.ModelProto, target: Target = CPU, edits: Sequence[Edit] = (), **settings: Any
    ) -> None:
        self.target = target
        self.on_gpu = target.on_gpu and has_gpu()
        self.where = "CUDA" if self.on_gpu else "CPU (no GPU)" if target.on_gpu else "CPU"
        self._settings = settings | {"on_gpu": self.on_gpu}
        self._files = contextlib.ExitStack()
        weakref.finalize(self, self._files.close)
        if expands := target.on_gpu and not self.on_gpu:
            edits = [*edits, expand]
        model, changes = self._edited(model, edits)
        if expands and changes[-1]:
            self.where = "CPU, with CUDA-only operators expanded (no GPU)"
        self._model = model
        loaded = self._load()
        self.inputs: dict[str, tuple[str, list[Any]]] = loaded["inputs"]
        self.outputs: dict[str, str] = loaded["outputs"]
        self.defaults: dict[str, tuple[str, list[Any]]] = loaded["defaults"]
        if loaded["on_cpu"]:
            self.where = f"CUDA, but {', '.join(loaded['on_cpu'])} fell back to the CPU"

    def _edited(
        self, source: Path | onnx.ModelProto, edits: Sequence[Edit]
    ) -> tuple[Path | onnx.ModelProto, list[object]]:
        if not edits:
            return source, []
        try:
            model = load_model(source)
            changes = [edit(model) for edit in edits]
        except (InputError, KernelLimit) as error:
            raise Refused(str(error)) from error
        return self._files.enter_context(stage(model, None)).path if any(changes) else source, changes

    def _source(self) -> str | bytes:
        return (
            self._model.SerializeToString()
            if isinstance(self._model, onnx.ModelProto)
            else os.path.abspath(self._model)
        )

    def _load(self) -> dict[str, Any]:
        self._process: Process = process()
        self._key, source = next(_keys), self._source()
        weakref.finalize(self, self._process.dropped.append, self._key)
        limit = LOAD_LIMIT_SECONDS + _LOAD_SECONDS_PER_BYTE * (
            len(source) if isinstance(source, bytes) else stored_size(source)
        )
        settings = self._settings
        if isinstance(source, str) and (lean := _without_weights(path := Path(source).resolve())):
            source, settings = lean, settings | {"weights_in": str(path.parent)}
        return self._process.request("load", self._key, source, settings, limit=limit)

    def _request(self, method: str, *arguments: Any) -> Any:
        if not self._process.is_alive:  # an earlier run crashed or hung
            self._load()
        return self._process.request(method, self._key, *arguments, limit=RUN_LIMIT_SECONDS)

    def element_type(self, name: str) -> np.dtype | None:
        """The NumPy type of a tensor input."""
        found = re.fullmatch(r"tensor\((\w+)\)", (self.inputs | self.defaults)[name][0])
        return ir.DataType[found[1].upper()].numpy() if found else None

    def cast(self, feeds: Feeds) -> Feeds:
        """The feeds in the types that this model declares."""
        types = {name: self.element_type(name) for name in feeds if name in self.inputs or name in self.defaults}
        held = {name for name, value in feeds.items() if isinstance(value, Held) and value.dtype == types.get(name)}
        return {
            name: value if name in held or types.get(name) is None else np.asarray(value, types[name])
            for name, value in feeds.items()
        }

    def run(self, feeds: Feeds) -> Outputs:
        return dict(zip(self.outputs, self._request("run", feeds)))

    def step(self, feeds: Feeds, hold: Collection[str]) -> tuple[Outputs, float]:
        """A run and its milliseconds. The tensors named in `hold` come back as `Held`, and any feed may be one."""
        held = {name: value.key for name, value in feeds.items() if isinstance(value, Held)}
        kinds = enumerate(self.outputs.items())
        keys = {place: next(_keys) for place, (name, kind) in kinds if name in hold and kind.startswith("tensor")}
        sent = {name: value for name, value in feeds.items() if name not in held}
        outputs, milliseconds = self._request("step", sent, held, keys)
        for place, key in keys.items():
            outputs[place] = Held(self._process, key, *outputs[place])
        return dict(zip(self.outputs, outputs)), milliseconds

    def milliseconds(self, feeds: Feeds) -> float:
        """The time of one run, without that of passing its inputs and outputs between the processes."""
        return self._request("milliseconds", feeds)

    def profile(self, feeds: Feeds) -> Counter[str]:
        """The time of each type of operator, after the runtime's own optimizations, in a session of its own."""
        return process().request("profile", next(_keys), self._source(), self._settings, feeds, limit=RUN_LIMIT_SECONDS)

    def replay(self, samples: Iterable[Sample]) -> Iterator[tuple[Sample, Outputs | Refused]]:
        """Runs each sample, with this model's own presents in decode steps. A refusal ends its decode loop."""
        carried: Feeds = {}
        previous: Outputs | None = None
        for sample in samples:
            if not sample.fed_back:
                carried = {}
            elif previous is None:
                continue
            else:
                carried |= {name: previous[output] for name, output in sample.fed_back.items()}
            try:
                previous = self.run(self.cast(sample.feeds | carried))
            except Refused as refusal:
                previous = None
                # A fresh exception: the traceback of the caught one would keep this session in memory.
                yield sample, type(refusal)(*refusal.args)
            else:
                yield sample, previous


def _without_weights(path: Path) -> bytes | None:
    """The runtime holds embedded weights twice while it loads them, but maps external ones."""
    if path.stat().st_size < MAPPED_FROM_BYTES or (installed_version() or OLDEST) < _MAPS_FOR_BYTES:
        return None
    return by_reference(path)


@functools.cache
def has_gpu() -> bool:
    """Whether a model really runs on CUDA: the GPU package lists the provider on machines without a device too."""
    try:
        return CUDA in process().request("about", limit=RUN_LIMIT_SECONDS)[1] and _loads(17, on_gpu=True)
    except Refused:
        return False


@functools.cache
def installed_version() -> Version | None:
    """None without a runtime that starts."""
    with contextlib.suppress(RuntimeMissing, Refused):
        return Version.parse(process().request("about", limit=RUN_LIMIT_SECONDS)[0])
    return None


@functools.cache
def newest_opset() -> int | None:
    """The highest opset that both the runtime and the onnx package know; None without a runtime."""
    with contextlib.suppress(RuntimeMissing):
        return next((opset for opset in range(onnx.defs.onnx_opset_version(), 0, -1) if _loads(opset)), None)
    return None


def _loads(opset: int, on_gpu: bool = False) -> bool:
    probe = f'<ir_version: 8, opset_import: ["": {opset}]> probe (float[1] x) => (float[1] y) {{ y = Relu(x) }}'
    source, host, key = onnx.parser.parse_model(probe).SerializeToString(), process(), next(_keys)
    try:
        host.request("load", key, source, {"on_gpu": on_gpu}, limit=RUN_LIMIT_SECONDS)
    except Refused:
        return False
    host.dropped.append(key)
    return True
