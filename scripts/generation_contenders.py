"""Makes SmolLM2 with each tool as its users would, and drives each runtime through one small interface."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

MODEL_ID, THREADS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2
OURS, BUILDER, LLAMA_CPP = "optimize-model", "GenAI builder", "llama.cpp"


class Text(Protocol):
    """One sequence with its KV cache."""

    def append(self, tokens: Sequence[int]) -> np.ndarray:
        """Returns the logits after the last token."""

    def rewind(self, length: int) -> None: ...


class _GenAIText:
    def __init__(self, folder: Path, capacity: int, threads: int) -> None:
        import onnxruntime_genai as og

        params = og.GeneratorParams(model := _genai_model(folder, threads))
        params.set_search_options(max_length=capacity)
        self._model, self._generator = model, og.Generator(model, params)

    def append(self, tokens: Sequence[int]) -> np.ndarray:
        self._generator.append_tokens(np.array(tokens, np.int32))
        return np.array(self._generator.get_logits()[0, -1])

    def rewind(self, length: int) -> None:
        self._generator.rewind_to(length)


@lru_cache(maxsize=1)
def _genai_model(folder: Path, threads: int) -> Any:
    import onnxruntime_genai as og

    og.disable_telemetry_events()
    config = og.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    return og.Model(config)


class _LlamaCppText:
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
        return (_LlamaCppText if self.tool == LLAMA_CPP else _GenAIText)(folder, capacity, threads)


def _run(*arguments: object) -> None:
    done = subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"error: {arguments[0]} failed: {done.stderr.strip()[-400:]}")


def _checkpoint() -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MODEL_ID, allow_patterns=["config.json", "tokenizer*", "model.safetensors"]))


def _ours(export: Path, calibration: Path, flags: str, folder: Path) -> None:
    data = [calibration] if flags.endswith("--data") else []
    _run("optimize_model", export, folder, "--genai", *([] if flags == "float32" else flags.split()), *data)


def _builder(setting: str, folder: Path) -> None:
    precision, _, algorithm = setting.partition(" ")
    extra = ["--extra_options", f"algo_config={algorithm}"] if algorithm else []
    places = ["-i", _checkpoint(), "-o", folder, "-c", folder / "cache"]
    _run("onnxruntime_genai.models.builder", *places, "-p", precision, "-e", "cpu", *extra)


def _llama_cpp(kind: str, folder: Path) -> None:
    import llama_cpp

    _write_gguf(_checkpoint(), floats := folder / "float32.gguf")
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


def contenders(export: Path, calibration: Path) -> list[Contender]:
    quantized = ("int8", "int8 --data", "int4 --data")
    settings = {
        OURS: (partial(_ours, export, calibration), ["float32", *(f"--quantize {flags}" for flags in quantized)]),
        BUILDER: (_builder, ["int8", "int4", "int4 k_quant_mixed"]),
        LLAMA_CPP: (_llama_cpp, ["Q8_0", "Q4_K_M", "Q4_0"]),
    }
    return [
        Contender(tool, setting, partial(write, setting))
        for tool, (write, choices) in settings.items()
        for setting in choices
    ]
