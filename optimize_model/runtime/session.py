"""A silent ONNX Runtime session for a target. The only module that imports the runtime."""

import contextlib
import ctypes
import functools
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir

from ..errors import InputError
from ..storage import load_model, stage
from ..targets import CPU, Target
from ..targets.operators.expansion import KernelLimit
from .expansion import expand
from .samples import Feeds, Sample

Outputs = dict[str, Any]

RUN_LIMIT_SECONDS = 300.0
"""A run is stopped after this long: a generated input may keep a Loop from ever ending."""

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4
_BFLOAT16 = "tensor(bfloat16)"


class RuntimeMissing(Exception):
    """ONNX Runtime is not installed."""


class Refused(Exception):
    """The runtime does not load the model, or does not run it on an input."""


class TimedOut(Refused):
    """A run took longer than the limit."""


class Session:
    """A loaded model, with the runtime's default optimizations or with none."""

    def __init__(
        self,
        model: Path | onnx.ModelProto,
        target: Target = CPU,
        *,
        in_file_order: bool = False,
        optimized: bool = True,
    ) -> None:
        options = _options()
        if not optimized:
            options.graph_optimization_level = _runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
        if in_file_order:  # Otherwise a side branch runs last, and all that it reads stays in memory until then.
            options.execution_order = _runtime().ExecutionOrder.PRIORITY_BASED
        self.target = target
        self.on_gpu = target.on_gpu and has_gpu()
        self.where = "CUDA" if self.on_gpu else "CPU"
        with contextlib.ExitStack() as files:
            if target.on_gpu and not self.on_gpu:
                self.where = "CPU (no GPU)"
                if (expanded := _expanded(model)) is not None:
                    self.where = "CPU, with CUDA-only operators expanded (no GPU)"
                    model = files.enter_context(stage(expanded, None)).path
            self._session = _load(model, options, self.on_gpu)
        self.inputs = {arg.name: (arg.type, arg.shape) for arg in self._session.get_inputs()}
        self.outputs = {arg.name: arg.type for arg in self._session.get_outputs()}
        self.defaults = {arg.name: (arg.type, arg.shape) for arg in self._session.get_overridable_initializers()}
        if self.on_gpu and (strays := operators_on_cpu(self._session)):
            self.where = f"CUDA, but {', '.join(strays)} fell back to the CPU"

    def element_type(self, name: str) -> np.dtype | None:
        """The NumPy type of a tensor input."""
        found = re.fullmatch(r"tensor\((\w+)\)", (self.inputs | self.defaults)[name][0])
        return ir.DataType[found[1].upper()].numpy() if found else None

    def cast(self, feeds: Feeds) -> Feeds:
        """The feeds in the types that this model declares."""
        types = {name: self.element_type(name) for name in feeds if name in self.inputs or name in self.defaults}
        return {name: v if types.get(name) is None else np.asarray(v, types[name]) for name, v in feeds.items()}

    def run(self, feeds: Feeds) -> Outputs:
        options = _runtime().RunOptions()
        options.log_severity_level = _FATAL_ONLY
        with ThreadPoolExecutor(1) as helper:  # This thread stays free for the limit, and for Ctrl-C.
            try:
                outputs = helper.submit(self.run_unguarded, feeds, options).result(RUN_LIMIT_SECONDS)
            except TimeoutError as error:
                raise TimedOut(f"a run took more than {RUN_LIMIT_SECONDS:g} s") from error
            except Exception as error:  # The runtime's exceptions share no other base.
                raise Refused(_one_line(error)) from error
            finally:
                options.terminate = True
        return dict(zip(self.outputs, outputs))

    def run_unguarded(self, feeds: Feeds, options: Any = None) -> list[Any]:
        """A run with no time limit and none of its overhead."""
        if _BFLOAT16 not in [*self.outputs.values(), *(declared for declared, _ in self.inputs.values())]:
            return self._session.run(None, feeds, options)
        values = {name: _to_ort_value(array) for name, array in feeds.items()}
        return [_from_ort_value(value) for value in self._session.run_with_ort_values(None, values, options)]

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


@functools.cache
def has_gpu() -> bool:
    """Whether a model really runs on CUDA: the GPU package lists the provider on machines without a device too."""
    return _CUDA in _runtime().get_available_providers() and _loads(17, on_gpu=True)


@functools.cache
def newest_opset() -> int | None:
    """The highest opset that both the runtime and the onnx package know; None without a runtime."""
    with contextlib.suppress(RuntimeMissing):
        return next((opset for opset in range(onnx.defs.onnx_opset_version(), 0, -1) if _loads(opset)), None)
    return None


def _loads(opset: int, on_gpu: bool = False) -> bool:
    probe = f'<ir_version: 8, opset_import: ["": {opset}]> probe (float[1] x) => (float[1] y) {{ y = Relu(x) }}'
    try:
        _load(onnx.parser.parse_model(probe), _options(), on_gpu)
    except Refused:
        return False
    return True


def operators_on_cpu(session: Any) -> list[str]:
    """The costly operators that the runtime gave to the CPU. It puts shape arithmetic there on purpose."""
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == _CPU]
    operators = {node.op_type for part in parts for node in part.get_nodes()}
    return sorted(name for name in operators if re.search("Attention|MatMul|Gemm|Conv|Norm|Gelu|Rotary", name))


def _runtime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise RuntimeMissing(
            "ONNX Runtime is not installed: install optimize-model[cpu], or optimize-model[gpu] for CUDA"
        ) from error
    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    return onnxruntime


def _options() -> Any:
    options = _runtime().SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Idle threads that spin would take cores from the comparison, and from the other session of a benchmark.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _load(model: Path | onnx.ModelProto, options: Any, on_gpu: bool) -> Any:
    # TF32 keeps ten bits of each factor, which would hide any difference of the size that we look for.
    providers = [(_CUDA, {"use_tf32": "0"}), _CPU] if on_gpu else [_CPU]
    if on_gpu:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        session = _runtime().InferenceSession(source, options, providers=providers, enable_fallback=0)
    except Exception as error:  # The runtime's exceptions share no other base.
        raise Refused(_one_line(error)) from error
    if on_gpu and _CUDA not in session.get_providers():
        raise Refused("the runtime fell back from CUDA to the CPU")
    return session


def _expanded(source: Path | onnx.ModelProto) -> ir.Model | None:
    """The model without CUDA-only operators, if it has any."""
    try:
        model = load_model(source)
        return model if expand(model) else None
    except (InputError, KernelLimit) as error:
        raise Refused(str(error)) from error


def _to_ort_value(array: np.ndarray) -> Any:
    dtype = ir.DataType.from_numpy(array.dtype)
    bits = array.view(np.uint16) if dtype == ir.DataType.BFLOAT16 else array
    return _runtime().OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(dtype))


def _from_ort_value(value: Any) -> np.ndarray:
    """The runtime has no NumPy type for bfloat16, so those tensors are copied as bytes."""
    if value.data_type() != _BFLOAT16:
        return value.numpy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, ir.DataType.BFLOAT16.numpy()).reshape(value.shape())


def _one_line(error: Exception) -> str:
    """The runtime's message without its status codes, file names and C++ signatures."""
    text = " ".join(str(error).split())
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", text)
    text = re.sub(r"\S+\.(cc|h|cpp):\d+ [^(]*\(.*?\)( const)?( \[with [^\]]*\])? ", "", text).strip()
    return text if len(text) <= 300 else f"{text[:120]} ... {text[-175:]}"
