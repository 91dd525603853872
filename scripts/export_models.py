"""Export or download the full-size models that benchmark.py times, one subfolder each.

Optimum pins transformers 4 and the dynamo exports use transformers 5, so run it once in each environment:

    pip install -r scripts/requirements-optimum.txt && python scripts/export_models.py optimum
    pip install -r scripts/requirements-dynamo.txt . && python scripts/export_models.py dynamo
"""

import no_telemetry  # noqa: F401

import argparse
import re
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

DEFAULT_FOLDER = Path("benchmark-models")
PUBLISHED = ["onnx/model.onnx", "onnx/model_quantized.onnx"]
TOKENIZER = ["config.json", "tokenizer.json", "tokenizer_config.json"]


def download(model_id: str, files: list[str], folder: Path) -> None:
    """The first file is the model."""
    from huggingface_hub import hf_hub_download

    for file in files:
        name = "model.onnx" if file == files[0] else Path(file).name
        shutil.copyfile(hf_hub_download(model_id, file), folder / name)


def export_with_optimum(model_id: str, task: str, folder: Path) -> None:
    from optimum.exporters.onnx import main_export

    main_export(model_id, folder, task=task, do_validation=False)


def export_text_encoder(model_id: str, folder: Path) -> None:
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_id)
    tokenizer.save_pretrained(folder)
    model = AutoModel.from_pretrained(model_id, add_pooling_layer=False).eval()
    sample = tokenizer(["one short text", "and one that is a little longer"], padding=True, return_tensors="pt")
    names = ["input_ids", "attention_mask", "token_type_ids"]
    axes = {0: torch.export.Dim("batch_size"), 1: torch.export.Dim("sequence_length", max=512)}
    torch.onnx.export(
        model,
        kwargs={name: sample[name] for name in names},
        f=folder / "model.onnx",
        input_names=names,
        output_names=["last_hidden_state"],
        dynamic_shapes=dict.fromkeys(names, axes),
        external_data=False,
    )


def export_vae_decoder(folder: Path) -> None:
    """Stable Diffusion's decoder. Its time does not depend on the weights, so they are random."""
    import torch
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    torch.onnx.export(
        torch.nn.Sequential(vae.post_quant_conv, vae.decoder).eval(),
        (torch.randn(2, 4, 8, 12),),
        folder / "model.onnx",
        input_names=["latent_sample"],
        output_names=["sample"],
        dynamic_shapes=({0: "batch_size", 2: "height", 3: "width"},),
        external_data=False,
    )


def export_unet(folder: Path) -> None:
    """Stable Diffusion 1.5's UNet, with random weights: 3.4 GB."""
    import torch
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    torch.onnx.export(
        UNet2DConditionModel(cross_attention_dim=768).eval(),
        (torch.randn(2, 4, 16, 24), torch.ones(2), torch.randn(2, 77, 768)),
        folder / "model.onnx",
        input_names=["sample", "timestep", "encoder_hidden_states"],
        output_names=["out_sample"],
        dynamic_shapes=({0: "batch_size", 2: "height", 3: "width"}, {0: "batch_size"}, {0: "batch_size"}),
        external_data=True,
    )


def export_hybrid(folder: Path) -> None:
    """A recurrent and an attention layer of Qwen3.5-0.8B's widths, with random weights and a small vocabulary."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.exporters import OnnxConfig, OnnxExporter

    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=10_000,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
    )
    ids = torch.randint(3, 90, (3, 11))
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    model, sample = AutoModelForCausalLM.from_config(config).eval(), {"input_ids": ids, "attention_mask": mask}
    OnnxExporter().export_for_generation(model, sample, OnnxConfig(dynamic=True)).save_pretrained(folder)
    config.save_pretrained(folder)


def export_as_the_command_does(model_id: str, layout: str, folder: Path) -> None:
    """The graphs that `optimize-model hf://...` starts from."""
    from huggingface_hub import snapshot_download

    from optimize_model.deliver.checkpoints.exporting import export
    from optimize_model.deliver.loaders import SMALL_FILES, small_files

    home = Path(snapshot_download(model_id, allow_patterns=[*SMALL_FILES, "model*.safetensors"]))
    export(model_id, home, folder, [layout], False, print)
    for path in small_files(home):
        shutil.copyfile(path, folder / path.name)


def optimum(model_id: str, task: str) -> Callable[[Path], None]:
    return partial(export_with_optimum, model_id, task)


RECIPES: dict[str, dict[str, Callable[[Path], None]]] = {
    "optimum": {
        "bert-base": optimum("google-bert/bert-base-uncased", "feature-extraction"),
        "minilm": partial(download, "Xenova/all-MiniLM-L6-v2", [*PUBLISHED, *TOKENIZER]),
        "smollm2": optimum("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"),
        "smollm2-360m": optimum("HuggingFaceTB/SmolLM2-360M-Instruct", "text-generation-with-past"),
        "reranker": optimum("cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification"),
        "vit-base": optimum("google/vit-base-patch16-224", "image-classification"),
        "distilgpt2": optimum("distilbert/distilgpt2", "text-generation-with-past"),
        "bart-base": optimum("facebook/bart-base", "text2text-generation-with-past"),
        "whisper-tiny": optimum("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
        "t5-small": optimum("google-t5/t5-small", "text2text-generation-with-past"),
        "flan-t5-small": optimum("google/flan-t5-small", "text2text-generation-with-past"),
        "sst2": optimum("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification"),
        "resnet50": optimum("microsoft/resnet-50", "image-classification"),
        "wav2vec2": optimum("facebook/wav2vec2-base-960h", "automatic-speech-recognition"),
        "kokoro": partial(download, "onnx-community/Kokoro-82M-v1.0-ONNX", PUBLISHED),
        "piper": partial(download, "rhasspy/piper-voices", ["en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"]),
    },
    "dynamo": {
        "minilm-dynamo": partial(export_text_encoder, "sentence-transformers/all-MiniLM-L6-v2"),
        "bert-base-dynamo": partial(export_text_encoder, "google-bert/bert-base-uncased"),
        "vae": export_vae_decoder,
        "unet": export_unet,
        "hybrid": export_hybrid,
        "granite": partial(export_as_the_command_does, "ibm-granite/granite-3.1-1b-a400m-instruct", "flat"),
        "smolvlm": partial(export_as_the_command_does, "HuggingFaceTB/SmolVLM-256M-Instruct", "native"),
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("environment", choices=RECIPES, help="which of the two environments this is")
    parser.add_argument("folder", nargs="?", type=Path, default=DEFAULT_FOLDER, help="default: %(default)s")
    parser.add_argument("--only", default="", metavar="REGEX", help="subfolders to make; those that exist are kept")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name, export in RECIPES[args.environment].items():
        if not re.search(args.only, name) or (args.folder / name).exists():
            continue
        # A subfolder appears whole, so an interrupted export is not taken for a finished one.
        with tempfile.TemporaryDirectory(dir=args.folder, prefix=".") as scratch:
            unfinished = Path(scratch) / name
            unfinished.mkdir()
            export(unfinished)
            unfinished.rename(args.folder / name)
        print(f"wrote {args.folder / name}", flush=True)


if __name__ == "__main__":
    main()
