"""Make the small real exports of tests/exports/ and examples/, or a wider survey of architectures.

Names read model-exporter-attention-opset[-part]. The exporters need different releases of their libraries, so run
it once in each environment:

    pip install -r scripts/requirements-optimum.txt && python scripts/make_test_models.py optimum
    pip install -r scripts/requirements-dynamo.txt && python scripts/make_test_models.py dynamo
    pip install -r scripts/requirements-tensorflow.txt && python scripts/make_test_models.py tensorflow
"""

import no_telemetry  # noqa: F401

import argparse
import re
import shutil
import sys
import tempfile
from pathlib import Path

import onnx
from google.protobuf.message import Message

ROOT = Path(__file__).resolve().parent.parent
EXAMPLE = "bert-optimum-eager-op14"
ENVIRONMENTS = {"optimum": "optimum", "torchscript": "dynamo", "dynamo": "dynamo", "tf2onnx": "tensorflow"}

# Of an export that has several files, the suite keeps only these.
KEPT_PARTS = {"bart-optimum-sdpa-op18": ["encoder", "decoder_merged"], "t5-optimum-eager-op18": ["decoder_with_past"]}

TEST_EXPORTS = {
    "optimum-eager-op14": "bert gpt2",
    "optimum-eager-op18": "gemma2 swin t5",
    "optimum-sdpa-op18": "bart bert_classifier distilbert llama modernbert roberta",
    "torchscript-sdpa-op17": "bert_mean_pooled unet",
    "dynamo-sdpa-op18": "vae_decoder",
    "dynamo-sdpa-op20": "bert llama vit",
    "dynamo-sdpa-op23": "bert",
    "tf2onnx-eager-op15": "bart bert keras_encoder t5_encoder",
}

SURVEY = {
    "optimum-eager-op14": "bloom codegen electra falcon_alibi gpt_bigcode gpt_neo gptj marian mobilebert mpt opt phi "
    "qwen2 roformer",
    "optimum-eager-op18": "beit convbert deberta_v2 falcon gemma3_text gpt_oss mistral mt5 pegasus siglip_vision",
    "optimum-sdpa-op14": "camembert deit gemma stablelm",
    "optimum-sdpa-op18": "bert_fp16 clip_vision cohere falcon falcon_alibi gemma3_text gpt_bigcode granite llama_fp16 "
    "llama_no_past_fp16 m2m100 mbart mistral olmo2 opt phi qwen2 xlm_roberta",
    "torchscript-eager-op14": "bert_lora torch_mha",
    "torchscript-sdpa-op17": "torch_encoder torch_mha wav2vec2",
    "dynamo-eager-op18": "bloom codegen convbert deberta_v2 gemma gptj olmo2 roformer torch_mha",
    "dynamo-eager-op20": "beit gpt_neo marian mt5 stablelm",
    "dynamo-sdpa-op18": "bert_lora camembert falcon mobilebert opt pegasus",
    "dynamo-sdpa-op20": "bert_fp16 clip_vision cohere electra gemma3_text gpt_bigcode m2m100 mistral nomic_bert phi "
    "siglip_vision torch_encoder wav2vec2",
    "dynamo-sdpa-op23": "deit granite mbart qwen2 torch_mha xlm_roberta",
}


def strip_provenance(message: Message) -> None:
    """Exporters record stack traces, with the paths of the machine that ran them."""
    for descriptor, value in message.ListFields():
        if descriptor.name in ("doc_string", "metadata_props"):
            message.ClearField(descriptor.name)
        elif descriptor.message_type:
            for child in [value] if isinstance(value, Message) else value:
                strip_provenance(child)


def export(model_name: str, exporter: str, attention: str, opset: int, folder: Path) -> None:
    # No environment has both frameworks.
    if exporter == "tf2onnx":
        from tiny_tensorflow import export_with_tf2onnx

        export_with_tf2onnx(model_name, opset, folder)
        return
    from tiny_exports import export_with_optimum, export_with_torch

    if exporter == "optimum":
        export_with_optimum(model_name, attention, opset, folder)
    else:
        export_with_torch(model_name, attention, opset, folder, dynamo=exporter == "dynamo")


def make(name: str, folder: Path) -> None:
    model_name, exporter, attention, opset = name.split("-")
    with tempfile.TemporaryDirectory() as scratch:
        export(model_name, exporter, attention, int(opset.removeprefix("op")), Path(scratch))
        for path in Path(scratch).glob("*.onnx"):
            part = re.sub("_?model", "", path.stem)
            if part in KEPT_PARTS.get(name, [part]):
                model = onnx.load(path)
                strip_provenance(model)
                onnx.save(model, folder / (f"{name}-{part}.onnx" if part else f"{name}.onnx"))
    if name == EXAMPLE:
        shutil.copyfile(folder / f"{name}.onnx", ROOT / "examples" / "bert-tiny.onnx")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("environment", choices=sorted(set(ENVIRONMENTS.values())), help="which one this is")
    parser.add_argument("--survey", type=Path, metavar="DIR", help="write the survey there, not the suite's exports")
    parser.add_argument("--only", default="", metavar="REGEX", help="names to make")
    args = parser.parse_args()
    catalogue, folder = (SURVEY, args.survey) if args.survey else (TEST_EXPORTS, ROOT / "tests" / "exports")
    folder.mkdir(parents=True, exist_ok=True)
    failures = 0
    for name in (f"{model}-{recipe}" for recipe, models in catalogue.items() for model in models.split()):
        if ENVIRONMENTS[name.split("-")[1]] != args.environment or not re.search(args.only, name):
            continue
        try:
            make(name, folder)
            print(f"made {name}", flush=True)
        except Exception as error:  # one architecture that a library release broke should not cost the others
            failures += 1
            print(f"FAILED {name}: {error.__cause__ or error!r}"[:400], file=sys.stderr)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
