"""Answers a prompt with a folder that `optimize-model --genai` wrote: python examples/generate.py FOLDER PROMPT"""

import json
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, as the runtime loads

import onnxruntime_genai as og

NEW_TOKENS = 200

if len(sys.argv) != 3 or not Path(sys.argv[1], "genai_config.json").is_file():
    sys.exit(__doc__)
folder, prompt = Path(sys.argv[1]), sys.argv[2]
model = og.Model(str(folder))
tokenizer = og.Tokenizer(model)
config = json.loads((folder / "genai_config.json").read_bytes())["model"]
settings = json.loads((folder / "tokenizer_config.json").read_bytes())
first = []
if (folder / "chat_template.jinja").exists() or "chat_template" in settings:
    messages = json.dumps([{"role": "user", "content": prompt}])
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
elif settings.get("add_bos_token") or b'"SpecialToken"' in (folder / "tokenizer.json").read_bytes():
    first = [config["bos_token_id"]]  # GenAI's tokenizer leaves it out, where transformers' adds it
tokens = [*first, *tokenizer.encode(prompt)]

params, context = og.GeneratorParams(model), config["context_length"]
params.set_search_options(max_length=min(len(tokens) + NEW_TOKENS, context))  # the size of the KV buffer
generator = og.Generator(model, params)
generator.append_tokens(tokens)
stream = tokenizer.create_stream()
while not generator.is_done():
    generator.generate_next_token()
    print(stream.decode(generator.get_next_tokens()[0]), end="", flush=True)
print()
