"""Takes six models from their names to folders, loads each with the lines that its report gives, and has it do its job.

    python scripts/check_checkpoints.py FOLDER --loading-python OTHER/bin/python [--only NAME] [-- FLAGS]

Run it where optimize-model[cpu,export,text,audio] is installed. Optimum needs transformers 4, so the other Python
has optimum-onnx[onnxruntime] and sentence-transformers. FLAGS, such as --fastest, go to the command.
"""

import no_telemetry  # noqa: F401

import argparse
import json
import subprocess
import sys
from pathlib import Path

PREPARE = "import numpy as np, torch, transformers\nfolder, name, revision = {!r}, {!r}, {!r}"
TOKENIZER = "tokenizer = transformers.AutoTokenizer.from_pretrained(folder)"
# Each job runs after the report's lines have defined `model`, and fails if the answer is wrong.
JOBS = {
    "cross-encoder/ms-marco-MiniLM-L6-v2": """
scores = model.predict([("Who wrote Hamlet?", text) for text in ("Shakespeare wrote Hamlet.", "Bananas are yellow.")])
print(scores)
assert scores[0] > 0 > scores[1]""",
    "intfloat/e5-small-v2": """
texts = ["query: how to boil an egg", "passage: Simmer the egg for six minutes.", "passage: Paris is in France."]
got, want = model.encode(texts), type(model)(name, revision=revision).encode(texts)
print("cosines with PyTorch's", cosines := (got * want).sum(1))
assert cosines.min() > 0.995 and got[0] @ got[1] > got[0] @ got[2]""",
    "openai/whisper-tiny": """
processor = transformers.AutoProcessor.from_pretrained(folder)
tones = np.sin(np.arange(48000) * np.repeat([0.1, 0.15, 0.2], 16000)).astype(np.float32) / 4
features = processor(tones, sampling_rate=16000, return_tensors="pt").input_features
original = transformers.WhisperForConditionalGeneration.from_pretrained(name, revision=revision)
tokens = (one.generate(features, language="en", max_new_tokens=3) for one in (model, original))
got, want = map(processor.batch_decode, tokens)
print(got, want)
assert got == want""",
    "google/flan-t5-small": f"""{TOKENIZER}
prompts = ["Translate English to German: The house is small.", "Translate to French: Thank you."]
texts = tokenizer.batch_decode(model.generate(**tokenizer(prompts, padding=True, return_tensors="pt")), True)
print(texts)
assert "Haus" in texts[0] and texts[1]""",
    "answerdotai/ModernBERT-base": f"""{TOKENIZER}
inputs = tokenizer("The capital of France is [MASK].", return_tensors="pt")
print(word := tokenizer.decode(model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id].argmax(-1)))
assert word.strip() == 'Paris'""",
    "HuggingFaceTB/SmolLM2-360M-Instruct": f"""{TOKENIZER}
chat = [dict(role="user", content="What is the capital of France?")]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
print(reply := tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0, inputs.input_ids.shape[1] :]))
assert 'Paris' in reply""",
}


def check(name: str, folder: Path, flags: list[str], loading_python: str) -> bool:
    output, report = folder / name.partition("/")[2], folder / f"{name.partition('/')[2]}.json"
    command = [sys.executable, "-m", "optimize_model", f"hf://{name}", output, "--report", report, *flags]
    if subprocess.run(command).returncode:
        return False
    found = json.loads(report.read_text())
    python = sys.executable if "ExportedModel" in found["load"][0] else loading_python
    code = [PREPARE.format(str(output), name, found["origin"]["revision"]), *found["load"], JOBS[name]]
    return subprocess.run([python, "-c", "\n".join(code)]).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--loading-python", required=True)
    parser.add_argument("--only", default="", help="a part of the names to check")
    parser.add_argument("flags", nargs="*")
    arguments = parser.parse_intermixed_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    names = [name for name in JOBS if arguments.only in name]
    passed = {name: check(name, arguments.folder, arguments.flags, arguments.loading_python) for name in names}
    print("\n".join(f"{'passed' if is_right else 'FAILED'}  {name}" for name, is_right in passed.items()))
    sys.exit(int(not all(passed.values())))


if __name__ == "__main__":
    main()
