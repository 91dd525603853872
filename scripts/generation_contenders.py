"""Makes SmolLM2 with each tool as its users would, and drives each runtime through one small interface."""

import json
import shutil
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

THREADS = 2
OURS, BUILDER, LLAMA_CPP, OPENVINO = "optimize-model", "GenAI builder", "llama.cpp", "OpenVINO GenAI"
_PAUSE_SECONDS = 0.05  # a runtime's threads spin for a while after its last run
# Or importing it sends a usage event to Intel.
_WITHOUT_TELEMETRY = "import sys; sys.modules['openvino_telemetry'] = None"


class Text(ABC):
    """One sequence with its KV cache."""

    @abstractmethod
    def append(self, tokens: Sequence[int]) -> np.ndarray:
        """Returns the logits after the last token."""

    @abstractmethod
    def rewind(self, length: int) -> None: ...

    def speed(self, before: Sequence[int], pieces: Sequence[Sequence[int]]) -> float:
        """Tokens a second, when the pieces follow `before`, with which the text begins."""
        self.rewind(len(before))
        time.sleep(_PAUSE_SECONDS)
        start = time.perf_counter()
        for piece in pieces:
            self.append(piece)
        return sum(map(len, pieces)) / (time.perf_counter() - start)


class _GenAIText(Text):
    def __init__(self, folder: Path, capacity: int, threads: int) -> None:
        self._model, self._generator = genai_model(folder, threads), genai_generator(folder, capacity, threads)

    def append(self, tokens: Sequence[int]) -> np.ndarray:
        self._generator.append_tokens(np.array(tokens, np.int32))
        return np.array(self._generator.get_logits()[0, -1])

    def rewind(self, length: int) -> None:
        self._generator.rewind_to(length)


@lru_cache(maxsize=1)
def genai_model(folder: Path, threads: int) -> Any:
    import onnxruntime_genai as og

    og.disable_telemetry_events()
    config = og.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    return og.Model(config)


def genai_generator(folder: Path, capacity: int, threads: int, *, speculates: bool = False) -> Any:
    import onnxruntime_genai as og

    params = og.GeneratorParams(model := genai_model(folder, threads))
    params.set_search_options(max_length=capacity, do_sample=False)
    if not speculates:
        params.set_speculative_options(ngram_size=0)
    return og.Generator(model, params)


class _OpenVinoText(Text):
    """Its pipeline gives no logits, so those come from a plain request on the same model."""

    def __init__(self, folder: Path, capacity: int, threads: int) -> None:
        exec(_WITHOUT_TELEMETRY)
        import openvino

        self._folder, self._settings, self._length = folder, {"INFERENCE_NUM_THREADS": threads}, 0
        model = openvino.Core().compile_model(folder / "openvino_model.xml", "CPU", self._settings)
        self._request, self._pipeline = model.create_infer_request(), None

    def append(self, tokens: Sequence[int]) -> np.ndarray:
        start, self._length = self._length, self._length + len(tokens)
        feeds = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, self._length), np.int64),
            "position_ids": np.arange(start, self._length)[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        return self._request.infer(feeds)["logits"][0, -1].copy()

    def rewind(self, length: int) -> None:
        raise NotImplementedError("its pipeline reads the whole text again")

    def speed(self, before: Sequence[int], pieces: Sequence[Sequence[int]]) -> float:
        """By the pipeline's own clock. Its steps follow the tokens that it chooses."""
        import openvino
        import openvino_genai

        if self._pipeline is None:
            scheduler = openvino_genai.SchedulerConfig()
            scheduler.enable_prefix_caching = bool(before)  # which would skip a prompt that is being timed
            self._pipeline = openvino_genai.LLMPipeline(
                self._folder, "CPU", scheduler_config=scheduler, **self._settings
            )
        prompt = openvino.Tensor(np.array([before or pieces[0]], np.int64))
        time.sleep(_PAUSE_SECONDS)
        times = self._pipeline.generate(prompt, max_new_tokens=len(pieces) + bool(before), ignore_eos=True).perf_metrics
        return 1000 / times.get_tpot().mean if before else 1000 * len(pieces[0]) / times.get_ttft().mean


class _LlamaCppText(Text):
    def __init__(self, folder: Path, capacity: int, threads: int) -> None:
        from llama_cpp import Llama

        settings = {"n_threads": threads, "n_threads_batch": threads}
        self._llama = Llama(str(folder / "model.gguf"), n_ctx=capacity, flash_attn=True, verbose=False, **settings)

    def append(self, tokens: Sequence[int]) -> np.ndarray:
        from llama_cpp import llama_get_logits_ith

        self._llama.eval(tokens)
        return np.ctypeslib.as_array(llama_get_logits_ith(self._llama.ctx, -1), (self._llama.n_vocab(),)).copy()

    def rewind(self, length: int) -> None:
        self._llama.n_tokens = length


@dataclass(frozen=True)
class Contender:
    tool: str
    setting: str
    write: Callable[[Path], object]

    @property
    def name(self) -> str:
        return f"{self.tool} {self.setting}"

    def made(self, home: Path) -> Path:
        """Its folder, which is kept: calibration takes minutes."""
        folder = home / "-".join(self.name.replace("--", "").split())
        if not folder.exists():
            print(f"making {self.name}", file=sys.stderr)
            shutil.rmtree(unfinished := folder.with_name(f".{folder.name}"), ignore_errors=True)
            unfinished.mkdir(parents=True)
            self.write(unfinished)
            unfinished.rename(folder)
        return folder

    def open(self, folder: Path, capacity: int, threads: int = THREADS) -> Text:
        return {LLAMA_CPP: _LlamaCppText, OPENVINO: _OpenVinoText}.get(self.tool, _GenAIText)(folder, capacity, threads)


def _run(module: str, *arguments: object) -> None:
    program = f"{_WITHOUT_TELEMETRY}; import runpy; runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    done = subprocess.run([sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"error: {module} failed: {done.stderr.strip()[-400:]}")


def _checkpoint(model_id: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model_id, allow_patterns=["config.json", "tokenizer*", "model.safetensors"]))


def _ours(export: Path, flags: str, folder: Path) -> None:
    timing = ["--threads", THREADS] if flags == "--fastest" else []
    _run("optimize_model", export, folder, "--genai", *([] if flags == "float32" else flags.split()), *timing)


def _builder(model_id: str, setting: str, folder: Path) -> None:
    precision, _, algorithm = setting.partition(" ")
    extra = ["--extra_options", f"algo_config={algorithm}"] if algorithm else []
    places = ["-i", _checkpoint(model_id), "-o", folder, "-c", folder / "cache"]
    _run("onnxruntime_genai.models.builder", *places, "-p", precision, "-e", "cpu", *extra)


def _openvino(model_id: str, precision: str, folder: Path) -> None:
    # Its default groups of 128 do not divide SmolLM2's width.
    form = ["--weight-format", precision, *(["--group-size", 64] if precision == "int4" else [])]
    source = ["-m", _checkpoint(model_id), "--task", "text-generation-with-past"]
    _run("optimum.commands.optimum_cli", "export", "openvino", *source, *form, folder)


def _llama_cpp(model_id: str, kind: str, folder: Path) -> None:
    import llama_cpp

    _write_gguf(_checkpoint(model_id), floats := folder / "float32.gguf")
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), THREADS
    if llama_cpp.llama_model_quantize(bytes(floats), bytes(folder / "model.gguf"), params):
        sys.exit(f"error: llama.cpp could not quantize to {kind}")
    floats.unlink()


def _write_gguf(checkpoint: Path, path: Path) -> None:
    """A Llama with a byte-level BPE tokenizer. The package of bindings does not ship llama.cpp's converter."""
    import gguf
    import ml_dtypes  # noqa: F401  (gives NumPy the checkpoint's bfloat16)
    from safetensors.numpy import load_file

    config = json.loads((checkpoint / "config.json").read_bytes())
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_bytes())["model"]
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(checkpoint / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp's RoPE pairs neighbours, and not halves
            weight = weight.reshape(-1, 2, head_size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def contenders(model_id: str, export: Path) -> list[Contender]:
    """None of them is given data."""
    settings = {
        OURS: (partial(_ours, export), ["float32", "--fastest", "--quantize int8", "--quantize int4"]),
        BUILDER: (partial(_builder, model_id), ["int8", "int4", "int4 k_quant_mixed"]),
        LLAMA_CPP: (partial(_llama_cpp, model_id), ["Q8_0", "Q4_K_M", "Q4_0"]),
        OPENVINO: (partial(_openvino, model_id), ["int8", "int4"]),
    }
    return [
        Contender(tool, setting, partial(write, setting))
        for tool, (write, choices) in settings.items()
        for setting in choices
    ]
