"""Holds ONNX Runtime's sessions in a process of their own, so that a hang or a crash there costs only that run.

It is started as a script and imports nothing of the package. Requests and answers are pickles on its standard streams.
"""

import ctypes
import faulthandler
import json
import os
import pickle
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from typing import Any

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4
_BFLOAT16, _BFLOAT16_CODE = "tensor(bfloat16)", 16
_PR_SET_PDEATHSIG = 1


class Server:
    def __init__(self) -> None:
        import onnxruntime

        onnxruntime.set_default_logger_severity(_FATAL_ONLY)
        self._ort = onnxruntime
        self.sessions: dict[int, Any] = {}
        self.arrays: dict[int, Any] = {}

    def about(self) -> tuple[str, list[str]]:
        return self._ort.__version__, self._ort.get_available_providers()

    def load(self, key: int, source: str | bytes, settings: dict[str, Any]) -> dict[str, Any]:
        options, on_gpu = self._options(settings), settings.get("on_gpu")
        # TF32 keeps ten bits of each factor, which would hide any difference of the size that we look for.
        providers = [(CUDA, {"use_tf32": "0"}), CPU] if on_gpu else [CPU]
        session = self._ort.InferenceSession(source, options, providers=providers, enable_fallback=0)
        if on_gpu and CUDA not in session.get_providers():
            raise RuntimeError("the runtime fell back from CUDA to the CPU")
        self.sessions[key] = session
        return {
            "inputs": {arg.name: (arg.type, arg.shape) for arg in session.get_inputs()},
            "outputs": {arg.name: arg.type for arg in session.get_outputs()},
            "defaults": {arg.name: (arg.type, arg.shape) for arg in session.get_overridable_initializers()},
            "on_cpu": operators_on_cpu(session) if on_gpu else [],
        }

    def _options(self, settings: dict[str, Any]) -> Any:
        options = self._ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, settings.get("threads") or 0
        # Idle threads that spin would take cores from the comparison, and from the other session of a benchmark.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not settings.get("optimized", True):
            options.graph_optimization_level = self._ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if settings.get("in_file_order"):  # Otherwise a side branch runs last, and all that it reads stays in memory.
            options.execution_order = self._ort.ExecutionOrder.PRIORITY_BASED
        if settings.get("on_gpu"):
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if folder := settings.get("weights_in"):
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        if folder := settings.get("profile_in"):
            options.enable_profiling, options.profile_file_prefix = True, os.path.join(folder, "profile")
        return options

    def run(self, key: int, feeds: dict[str, Any]) -> list[Any]:
        session, options = self.sessions[key], self._ort.RunOptions()
        options.log_severity_level = _FATAL_ONLY
        if all(arg.type != _BFLOAT16 for arg in (*session.get_inputs(), *session.get_outputs())):
            return session.run(None, feeds, options)
        values = {name: self._to_ort_value(array) for name, array in feeds.items()}
        return [_from_ort_value(value) for value in session.run_with_ort_values(None, values, options)]

    def milliseconds(self, key: int, feeds: dict[str, Any]) -> float:
        start = time.perf_counter()
        self.run(key, feeds)
        return (time.perf_counter() - start) * 1000

    def step(self, key: int, feeds: dict[str, Any], held: dict[str, int], hold: dict[int, int]) -> tuple[Any, float]:
        """A run and its milliseconds. Of the outputs at the places in `hold`, only the shape and the type are sent."""
        start = time.perf_counter()
        outputs = self.run(key, feeds | {name: self.arrays[array] for name, array in held.items()})
        spent = (time.perf_counter() - start) * 1000
        for place, array in hold.items():
            self.arrays[array] = output = outputs[place]
            outputs[place] = output.shape, output.dtype
        return outputs, spent

    def drop(self, keys: list[int]) -> None:
        had_session = not self.sessions.keys().isdisjoint(keys)
        for key in keys:
            self.sessions.pop(key, None)
            self.arrays.pop(key, None)
        # glibc keeps freed weights of up to 32 MB for itself, so they would lie beside the next model's mapped ones.
        if had_session and sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)

    def fetch(self, key: int) -> Any:
        return self.arrays[key]

    def profile(self, key: int, source: str | bytes, settings: dict[str, Any], feeds: dict[str, Any]) -> Counter[str]:
        """The microseconds that each type of operator takes in the second run."""
        with tempfile.TemporaryDirectory() as folder:
            self.load(key, source, settings | {"profile_in": folder})
            for _ in range(2):
                self.run(key, feeds)
            with open(self.sessions.pop(key).end_profiling(), encoding="utf-8", errors="replace") as file:
                events = json.load(file, strict=False)
        start = max(event["ts"] for event in events if event["name"] == "model_run")
        times: Counter[str] = Counter()
        for event in events:
            operator = event.get("args", {}).get("op_name")
            # The time of a node with a body is that of the nodes in it.
            if (
                event["name"].endswith("_kernel_time")
                and event["ts"] >= start
                and operator not in ("If", "Loop", "Scan")
            ):
                times[operator] += event["dur"]
        return times

    def _to_ort_value(self, array: Any) -> Any:
        if array.dtype.name != "bfloat16":
            return self._ort.OrtValue.ortvalue_from_numpy(array)
        return self._ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view("uint16"), _BFLOAT16_CODE)


def _from_ort_value(value: Any) -> Any:
    """The runtime has no NumPy type for bfloat16, so those tensors are copied as bytes."""
    if value.data_type() != _BFLOAT16:
        return value.numpy()
    import ml_dtypes
    import numpy

    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy.frombuffer(data, ml_dtypes.bfloat16).reshape(value.shape())


def operators_on_cpu(session: Any) -> list[str]:
    """The costly operators that the runtime gave to the CPU. It puts shape arithmetic there on purpose."""
    assigned: list[Any] = getattr(session, "get_provider_graph_assignment_info", list)()  # older runtimes do not tell
    operators = {node.op_type for part in assigned if part.ep_name == CPU for node in part.get_nodes()}
    return sorted(name for name in operators if re.search("Attention|MatMul|Gemm|Conv|Norm|Gelu|Rotary", name))


def main() -> None:
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the runtime prints must not land among the answers
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends Ctrl-C to the whole group
    if sys.platform == "linux":  # a killed command leaves no run behind
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    sys.path[:] = pickle.load(requests)
    server = Server()
    while requests.peek(1):  # type: ignore[union-attr]
        method, arguments, limit, dropped = pickle.load(requests)
        # This watchdog needs no GIL, which the runtime holds while it loads a model.
        faulthandler.dump_traceback_later(limit, exit=True)
        server.drop(dropped)
        try:
            answer = None, getattr(server, method)(*arguments)
        except Exception as error:  # The runtime's exceptions share no other base.
            answer = str(error) or type(error).__name__, None  # type: ignore[assignment]
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        del answer, arguments


if __name__ == "__main__":
    main()
