"""Times a folder's replies with and without speculation. The prompts are model-written."""

import json
import time
from pathlib import Path

import numpy as np
from generation_contenders import THREADS, genai_generator, genai_model

CHATS = (
    "What causes the seasons?",
    "Suggest a simple dinner for two, without meat.",
    "Write a short story about a lost umbrella.",
    "How do I get better at public speaking?",
)
REWRITES = ("Repeat this passage word for word:", "Correct the spelling in this passage, and change nothing else:")
REPLY, PASSAGE = 96, 500  # tokens, characters


def speculates(folder: Path) -> bool:
    config = folder / "genai_config.json"
    return config.exists() and "ngram_size" in json.loads(config.read_bytes()).get("speculative", {})


def reply(folder: Path, prompt: np.ndarray, *, speculating: bool) -> tuple[list[int], float]:
    """The greedy reply, and its seconds without the prompt's."""
    generator = genai_generator(folder, len(prompt) + REPLY, THREADS, speculates=speculating)
    generator.append_tokens(prompt)
    start = time.perf_counter()
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0)[len(prompt) :].tolist(), time.perf_counter() - start


def speculation_table(name: str, folder: Path, text: str, rounds: int) -> str:
    import onnxruntime_genai as og

    tokenizer = og.Tokenizer(genai_model(folder, THREADS))
    passages = [text[start : start + PASSAGE] for start in (6000, 9000)]
    kinds = {"Chat": CHATS, "Rewriting a passage": [f"{ask}\n\n{passage}" for ask in REWRITES for passage in passages]}
    lines = [
        f"| {name}, tokens a second | Without speculation | With | Ratio | Same replies |",
        "| --- |" + " ---: |" * 4,
    ]
    for kind, requests in kinds.items():
        tokens, seconds, same = np.zeros(2), np.zeros(2), 0
        for request in requests:
            chat = tokenizer.apply_chat_template(
                json.dumps([{"role": "user", "content": request}]), add_generation_prompt=True
            )
            runs = [
                [reply(folder, tokenizer.encode(chat), speculating=on) for on in (False, True)] for _ in range(rounds)
            ]
            (plain, _), (guessed, _) = runs[0]
            tokens += len(plain), len(guessed)
            seconds += np.median([[taken for _, taken in pair] for pair in runs], axis=0)
            same += plain == guessed
        without, using = tokens / seconds
        lines.append(f"| {kind} | {without:.0f} | {using:.0f} | {using / without:.2f} | {same} of {len(requests)} |")
    return "\n".join(lines)
