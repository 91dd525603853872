"""The lines of code that load a folder that we wrote. They are read from its files, so they suit any origin."""

import json
from pathlib import Path

from ..models.export import COMPONENTS, Part
from ..models.settings import Settings
from .loaders import LOADERS, embeds, reranks

# By the end of the architecture's name: Optimum's class, and transformers.js's task.
_HEADS = {
    "SequenceClassification": "text-classification",
    "TokenClassification": "token-classification",
    "QuestionAnswering": "question-answering",
    "MaskedLM": "fill-mask",
    "CausalLM": "text-generation",
    "ImageClassification": "image-classification",
    "SemanticSegmentation": "image-segmentation",
    "AudioClassification": "audio-classification",
    "CTC": "automatic-speech-recognition",
}
_BY_ENCODER_INPUT = {
    "input_ids": ("Seq2SeqLM", "text2text-generation"),
    "input_features": ("SpeechSeq2Seq", "automatic-speech-recognition"),
    "input_values": ("SpeechSeq2Seq", "automatic-speech-recognition"),
    "pixel_values": ("Vision2Seq", "image-to-text"),
}


def load_lines(folder: Path, written: list[Path], loader: str | None, in_browser: bool) -> list[str]:
    """There are none if no loader is known to take the folder, and it has several graphs."""
    path = _literal(folder)
    if loader == "genai":
        return ["import onnxruntime_genai as og", f"model = og.Model({path})"]
    is_js = loader == "transformers.js" or in_browser
    graphs = LOADERS["transformers.js" if is_js else "optimum"].graphs_in(folder)
    head, task = _head(folder, graphs) if graphs and set(graphs) <= set(written) else (None, None)
    if is_js and task and graphs[0].parent != folder:
        return [
            'import { env, pipeline } from "@huggingface/transformers";',
            f"env.allowLocalModels = true; env.localModelPath = {_literal(folder.parent)};",
            f'const model = await pipeline("{task}", {_literal(Path(folder.name))}, {{ dtype: "fp32" }});',
        ]
    if in_browser:
        lines = ['import * as ort from "onnxruntime-web";', "const session = await ort.InferenceSession.create({});"]
        return [lines[0], lines[1].format(_literal(written[0]))] if len(written) == 1 else []
    kinds = {"FeatureExtraction": embeds(folder), "SequenceClassification": reranks(folder)}
    if head in kinds and (loader == "sentence-transformers" or (loader is None and kinds[head])):
        name = "SentenceTransformer" if head == "FeatureExtraction" else "CrossEncoder"
        return [f"from sentence_transformers import {name}", f'model = {name}({path}, backend="onnx")']
    if loader != "optimum" and (folder / COMPONENTS).exists() and LOADERS["transformers"].graphs_in(folder):
        needs = "transformers 5" + (f"; with 4, use Optimum's ORTModelFor{head}" if head else "")
        return [
            f"from transformers.exporters import ExportedModel  # {needs}",
            f"model = ExportedModel.from_pretrained({path})",
        ]
    if head:
        takes_cache = head not in ("CausalLM", "Seq2SeqLM", "SpeechSeq2Seq", "Vision2Seq") or _has_cache(graphs)
        avoids_merged = bool(graphs[2:]) and graphs[0].with_name("decoder_model_merged.onnx").exists()
        arguments = path + ", use_cache=False" * (not takes_cache) + ", use_merged=False" * avoids_merged
        return [
            f"from optimum.onnxruntime import ORTModelFor{head}",
            f"model = ORTModelFor{head}.from_pretrained({arguments})",
        ]
    lines = ["import onnxruntime", f"session = onnxruntime.InferenceSession({_literal(written[0])})"]
    return lines if len(written) == 1 else []


def _head(folder: Path, graphs: list[Path]) -> tuple[str | None, str | None]:
    if not (settings := Settings((folder,))).find("config.json"):
        return None, None
    signature = Part(graphs[0]).signature
    if graphs[1:]:
        return _BY_ENCODER_INPUT.get(signature.inputs[0].name, (None, None))
    if "last_hidden_state" in signature.outputs:
        return "FeatureExtraction", "feature-extraction"
    architecture = str(settings.get("architectures")).replace("LMHeadModel", "ForCausalLM")
    has_scores = any(name.endswith("logits") for name in signature.outputs)
    return next((head for head in _HEADS.items() if has_scores and f"For{head[0]}'" in architecture), (None, None))


def _has_cache(graphs: list[Path]) -> bool:
    return bool(Part(graphs[-1]).signature.presents)


def _literal(path: Path) -> str:
    """A string in Python and in JavaScript."""
    return json.dumps(path.as_posix(), ensure_ascii=False)
