"""The jobs of fastest_race.py: what is timed, what is scored on unseen data, and the rival in int8.

Each is written against the runtimes directly, so that it checks our report and does not repeat it.
"""

import json
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import workloads
from contenders import THREADS, compile_with_openvino, open_session
from onnxruntime import InferenceSession
from tokenizers import Tokenizer
from workloads import Feeds, accepted

Model = Callable[[Feeds], np.ndarray]
NNCF, CTRANSLATE2 = "OpenVINO with NNCF", "CTranslate2 int8"
_CALIBRATION_SAMPLES, _BATCH = 96, 16


def sentences(path: Path) -> list[str]:
    return [found for found in re.split(r"(?<=[a-z]\.)\s+", path.read_text()) if 40 < len(found) < 400]


@dataclass
class Job:
    """One graph. `folder` is the export, and `data` is what accuracy_data.py gathers."""

    folder: Path
    data: Path
    feeds: Callable[[Path], Feeds]
    rival = NNCF

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.enable_truncation(128)
        return tokenizer

    def open(self, folder: Path) -> Model:
        session = open_session(folder / "model.onnx")
        return lambda feeds: session.run([session.get_outputs()[0].name], accepted(session, feeds))[0]

    def make_rival(self, place: Path) -> None:
        sys.modules.setdefault("openvino_telemetry", None)
        import nncf
        import openvino

        model = openvino.Core().read_model(self.folder / "model.onnx")
        names = {name for port in model.inputs for name in port.names}
        batches = self.batches("calibration", _CALIBRATION_SAMPLES, rows=1)
        samples = nncf.Dataset([{name: batch[name] for name in names & batch.keys()} for batch in batches])
        kind = nncf.ModelType.TRANSFORMER
        quantized = nncf.quantize(model, samples, model_type=kind, subset_size=len(batches))
        openvino.save_model(quantized, place / "model.xml", compress_to_fp16=False)

    def open_rival(self, place: Path) -> Model:
        run = compile_with_openvino(place / "model.xml")
        return lambda feeds: run(feeds)[0].copy()

    def timed(self) -> Feeds:
        return self.feeds(self.folder / "model.onnx")

    def texts(self, part: str, count: int) -> Sequence[str | tuple[str, str]]:
        return sentences(self.data / f"{part}.txt")[:count]

    def batches(self, part: str, count: int, rows: int = _BATCH) -> list[Feeds]:
        encoded, batches = self.tokenizer.encode_batch(self.texts(part, count)), []
        for group in (encoded[start : start + rows] for start in range(0, len(encoded), rows)):
            for text in group:
                text.pad(max(map(len, group)))
            fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
            batches.append({name: np.array([getattr(text, own) for text in group]) for name, own in fields.items()})
        return batches

    def answers(self, model: Model) -> np.ndarray:
        return np.concatenate([model(batch) for batch in self.batches("evaluation", 400)])

    def score(self, want: np.ndarray, got: np.ndarray) -> str:
        return f"labels kept {np.mean(want.argmax(-1) == got.argmax(-1)):.1%}"


class Embedding(Job):
    def answers(self, model: Model) -> np.ndarray:
        batches = self.batches("evaluation", 128)
        return np.concatenate([(model(batch) * batch["attention_mask"][..., None]).sum(1) for batch in batches])

    def score(self, want: np.ndarray, got: np.ndarray) -> str:
        return f"cosine {np.mean((want * got).sum(1) / np.linalg.norm(want, axis=1) / np.linalg.norm(got, axis=1)):.4f}"


class Reranking(Job):
    def texts(self, part: str, count: int) -> list[tuple[str, str]]:
        """The start of a sentence against itself and the next ones."""
        found = sentences(self.data / f"{part}.txt")
        return [(" ".join(found[at - at % 4].split()[2:9]), found[at]) for at in range(count)]

    def score(self, want: np.ndarray, got: np.ndarray) -> str:
        return f"scores off by {np.std(want - got) / np.std(want):.1%}"


class Images(Job):
    def batches(self, part: str, count: int, rows: int = 1) -> list[Feeds]:
        from PIL import Image

        files = sorted((self.data / "images" / part).iterdir())[: min(count, 100)]
        pixels = (
            np.asarray(Image.open(file).resize((224, 224), Image.Resampling.BILINEAR), np.float32) for file in files
        )
        return [{"pixel_values": image.transpose(2, 0, 1)[None] / 127.5 - 1} for image in pixels]


class Prompt(Job):
    rival = ""

    def answers(self, model: Model) -> np.ndarray:
        """The logits after prefixes of many lengths, since only the last token's may be there."""
        empty, rows = self.timed(), []
        for at, paragraph in enumerate((self.data / "evaluation.txt").read_text().splitlines()[:200]):
            ids = np.array([self.tokenizer.encode(paragraph).ids[: 8 + at % 64]])
            fed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
            rows.append(model(empty | fed)[0, -1])
        logits = np.array(rows, np.float64)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def score(self, want: np.ndarray, got: np.ndarray) -> str:
        return f"KL {(np.exp(want) * (want - got)).sum(1).mean():.4f}"


@dataclass
class Translation(Job):
    """The whole job, greedily, one input at a time."""

    checkpoint: str = ""
    rival = CTRANSLATE2
    most_tokens = 96

    @cached_property
    def config(self) -> dict:
        return json.loads((self.folder / "config.json").read_bytes())

    @property
    def start(self) -> list[int]:
        return [self.config["decoder_start_token_id"]]

    def open(self, folder: Path) -> Model:
        names = "encoder", "decoder", "decoder_with_past"
        encoder, first, step = (open_session(folder / f"{name}_model.onnx") for name in names)

        def generate(source: Feeds) -> np.ndarray:
            feeds = {"encoder_hidden_states": encoder.run(None, source)[0], "input_ids": np.array([self.start])}
            feeds["encoder_attention_mask"], session, tokens = source.get("attention_mask"), first, []
            while len(tokens) < self.most_tokens:
                feeds["cache_position"] = np.array([len(self.start) + len(tokens) - 1])
                logits, *caches = session.run(None, accepted(session, feeds))
                if (token := int(logits[0, -1].argmax())) == self.config["eos_token_id"]:
                    break
                pasts = (spec.name.replace("present", "past_key_values") for spec in session.get_outputs()[1:])
                feeds, session = feeds | dict(zip(pasts, caches)) | {"input_ids": np.array([[token]])}, step
                tokens.append(token)
            return np.array(tokens, int)

        return generate

    def make_rival(self, place: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(self.checkpoint).convert(str(place), quantization="int8", force=True)

    def open_rival(self, place: Path) -> Model:
        import ctranslate2

        translator = ctranslate2.Translator(str(place), compute_type="int8", intra_threads=THREADS)

        def generate(source: Feeds) -> np.ndarray:
            words = [*map(self.tokenizer.id_to_token, source["input_ids"][0])]
            (reply,) = translator.translate_batch([words], beam_size=1, max_decoding_length=self.most_tokens)
            return np.array([*map(self.tokenizer.token_to_id, reply.hypotheses[0])], int)

        return generate

    def sources(self) -> list[Feeds]:
        short = [text for text in sentences(self.data / "evaluation.txt") if len(text) < 140][:50]
        encoded = (np.array([self.tokenizer.encode(f"translate English to German: {text}").ids]) for text in short)
        return [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in encoded]

    def answers(self, model: Model) -> np.ndarray:
        return np.array([self.tokenizer.decode(model(source).tolist()) for source in self.sources()])

    def score(self, want: np.ndarray, got: np.ndarray) -> str:
        from sacrebleu import corpus_chrf

        blank = sum(not reply.strip() for reply in got)
        return f"chrF {corpus_chrf(got.tolist(), [want.tolist()]).score:.0f}" + f", {blank} blank" * bool(blank)


class Transcription(Translation):
    @property
    def start(self) -> list[int]:
        words = "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"
        return [*map(self.tokenizer.token_to_id, words)]

    def open_rival(self, place: Path) -> Model:
        import ctranslate2

        model = ctranslate2.models.Whisper(str(place), compute_type="int8", intra_threads=THREADS)
        generate = partial(model.generate, prompts=[self.start], beam_size=1, suppress_tokens=[], suppress_blank=False)
        return lambda source: np.array(
            generate(ctranslate2.StorageView.from_array(source["input_features"]))[0].sequences_ids[0], int
        )

    def sources(self) -> list[Feeds]:
        """Recordings joined into clips of up to 30 s."""
        import soundfile
        import soxr
        from transformers import WhisperFeatureExtractor

        clips, silence = [np.zeros(0)], np.zeros(8000)
        for file in sorted((self.data / "speech/evaluation").iterdir()):
            sound = np.concatenate([soxr.resample(*soundfile.read(file), 16_000), silence])
            clips += [np.zeros(0)] * (len(clips[-1]) + len(sound) > 30 * 16_000)
            clips[-1] = np.concatenate([clips[-1], sound])
        extractor = WhisperFeatureExtractor.from_pretrained(self.folder)
        features = (extractor(clip, sampling_rate=16_000, return_tensors="np").input_features for clip in clips[:10])
        return [{"input_features": np.ascontiguousarray(found)} for found in features]

    def score(self, want: np.ndarray, got: np.ndarray) -> str:
        import jiwer

        words = ([re.sub(r"[^\w ]", "", text.lower()) for text in side] for side in (want, got))
        return f"WER {jiwer.wer(*words):.1%}"


class Description(Translation):
    """A vision-language model's graphs, as transformers' exporter cuts them. Each image is one tile."""

    rival, most_tokens = "", 48

    def open(self, folder: Path) -> Model:
        names = "image_encoder", "connector", "embed_tokens", "language_model", "lm_head", "decode"
        eye, connector, table, reader, head, step = (open_session(folder / f"{name}.onnx") for name in names)
        pasts = [spec.name.replace("output.", "input.", 1) for spec in step.get_outputs()[1:]]

        def through(session: InferenceSession, array: np.ndarray) -> np.ndarray:
            return session.run(None, {session.get_inputs()[0].name: array})[0]

        def generate(source: Feeds) -> np.ndarray:
            vectors, length = through(table, ids := source["input_ids"]), ids.size
            features = through(connector, eye.run(None, accepted(eye, source))[0])
            vectors[ids == self.config["image_token_id"]] = features[0]
            feeds = {
                "inputs_embeds": vectors,
                "attention_mask": np.ones_like(ids),
                "position_ids": np.arange(length)[None],
            }
            states, *caches = reader.run(None, feeds)
            logits, tokens = through(head, states[:, -1:]), []
            while (token := int(logits[0, -1].argmax())) != self.end and len(tokens) < self.most_tokens:
                feeds = workloads.one_token(length + len(tokens)) | {"input_ids": np.array([[token]])}
                logits, *caches = step.run(None, accepted(step, feeds | dict(zip(pasts, caches))))
                tokens.append(token)
            return np.array(tokens, int)

        return generate

    @cached_property
    def end(self) -> int:
        return self.tokenizer.token_to_id("<end_of_utterance>")

    def sources(self) -> list[Feeds]:
        from PIL import Image
        from transformers import AutoProcessor

        processor = AutoProcessor.from_pretrained(self.folder, do_image_splitting=False)
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is in this picture?"}]}]
        prompt, sources = processor.apply_chat_template(chat, add_generation_prompt=True), []
        for file in sorted((self.data / "images/evaluation").iterdir())[:8]:
            found = processor(text=prompt, images=[Image.open(file)], return_tensors="np")
            pixels, patch = found["pixel_values"][0], self.config["vision_config"]["patch_size"]
            patches = np.ones((1, pixels.shape[2] // patch, pixels.shape[3] // patch), bool)
            sources.append({"input_ids": found["input_ids"], "pixel_values": pixels, "patch_attention_mask": patches})
        return sources


@dataclass(frozen=True)
class Entry:
    name: str
    model: str
    job: Callable[[Path, Path], Job]
    flags: tuple[str, ...] = ()
    """Besides --fastest. DATA stands for the data folder."""


def _job(kind: type[Job], feeds: Callable[[Path], Feeds] = dict, **more: str) -> Callable[[Path, Path], Job]:
    return partial(kind, feeds=feeds, **more)


FULL, BIG = partial(workloads.text, [128] * 16), ("--batch=16", "--length=128")
IMAGE = partial(workloads.array, "pixel_values", (1, 3, 224, 224))
ENTRIES = [
    Entry("MiniLM, padded 16x128", "minilm", _job(Embedding, workloads.PADDED), ("--remove-padding",)),
    Entry("MiniLM, 16x128", "minilm", _job(Embedding, FULL), BIG),
    Entry("Reranker, 16x128", "reranker", _job(Reranking, FULL), BIG),
    Entry("BERT-base, 1x128", "bert-base", _job(Embedding, workloads.PARAGRAPH)),
    Entry("SST-2, 1x128", "sst2", _job(Job, workloads.PARAGRAPH), ("--data=DATA/calibration.txt", "--max-loss=0.02")),
    Entry("ViT-base, one image", "vit-base", _job(Images, IMAGE), ("--data=DATA/images/calibration",)),
    Entry(
        "SmolLM2, 256-token prompt", "smollm2", _job(Prompt, partial(workloads.prompt, 256)), ("--last-token-logits",)
    ),
    Entry("flan-t5-small, whole job", "flan-t5-small", _job(Translation, checkpoint="google/flan-t5-small")),
    Entry(
        "Whisper-tiny, 30 s, whole job",
        "whisper-tiny",
        _job(Transcription, checkpoint="openai/whisper-tiny"),
        ("--data=DATA/speech/calibration",),
    ),
    Entry("SmolVLM, whole job", "smolvlm", _job(Description), ("--data=DATA/images/calibration",)),
]
