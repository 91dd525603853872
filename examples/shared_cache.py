"""Decodes in a plain session, with one KV buffer for past and present: python examples/shared_cache.py MODEL.onnx

`optimize-model --genai decoder.onnx MODEL.onnx` writes such a model.
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, as the runtime loads

import numpy as np
import onnxruntime as ort

CAPACITY = 32

if len(sys.argv) != 2:
    sys.exit(__doc__)
session = ort.InferenceSession(sys.argv[1])
binding, inputs = session.io_binding(), {spec.name: spec.shape for spec in session.get_inputs()}
text, done = [5, 9, 3], 0

binding.bind_output("logits")
for name in (name for name in inputs if name.startswith("past_key_values")):
    _, heads, _, size = inputs[name]
    buffer = ort.OrtValue.ortvalue_from_shape_and_type([1, heads, CAPACITY, size], np.float32)  # or on "cuda"
    binding.bind_ortvalue_input(name, buffer)
    binding.bind_ortvalue_output(name.replace("past_key_values", "present"), buffer)

while len(text) < CAPACITY:
    feeds = {"input_ids": text[done:], "attention_mask": [1] * len(text), "position_ids": range(done, len(text))}
    for name in feeds.keys() & inputs.keys():
        binding.bind_cpu_input(name, np.array([feeds[name]], np.int64))
    session.run_with_iobinding(binding)
    done = len(text)
    text.append(int(binding.get_outputs()[0].numpy().argmax()))
print(text)
