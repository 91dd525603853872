"""Two-layer TensorFlow models with random weights, exported by tf2onnx."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tf2onnx
import tf_keras
import transformers

TEXT = ("input_ids", "attention_mask")
SIZES = {"vocab_size": 100, "max_position_embeddings": 128}
BERT = SIZES | {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
BART = SIZES | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 64}.items()
}


class KerasEncoder(tf_keras.Model):
    """Keras' own attention, and its layer norm at the default epsilon, where it runs as a batch norm."""

    def __init__(self) -> None:
        super().__init__()
        layers = tf_keras.layers
        self.embedding = layers.Embedding(100, 32)
        self.blocks = [(layers.MultiHeadAttention(4, 8), layers.LayerNormalization()) for _ in range(2)]

    def call(self, inputs: dict[str, tf.Tensor]) -> tuple[tf.Tensor]:
        x, mask = self.embedding(inputs["input_ids"]), inputs["attention_mask"][:, None]
        for attention, norm in self.blocks:
            x = norm(x + attention(x, x, attention_mask=mask))
        return (x,)


# They take GELU's tanh form: the exact one is exported as Erfc, which is no ONNX operator.
MODELS: dict[str, tuple[Callable[[], Any], tuple[str, ...]]] = {
    "keras_encoder": (KerasEncoder, TEXT),
    "bert": (
        lambda: transformers.TFBertModel(transformers.BertConfig(hidden_act="gelu_new", **BERT)),
        (*TEXT, "token_type_ids"),
    ),
    "bart": (
        lambda: transformers.TFBartModel(
            transformers.BartConfig(d_model=32, activation_function="gelu_new", use_cache=False, **BART)
        ),
        (*TEXT, "decoder_input_ids"),
    ),
    "t5_encoder": (
        lambda: transformers.TFT5EncoderModel(
            transformers.T5Config(vocab_size=100, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
        ),
        TEXT,
    ),
}


def export_with_tf2onnx(name: str, opset: int, folder: Path) -> None:
    build, inputs = MODELS[name]
    model, rng = build(), np.random.default_rng(0)
    model({key: tf.ones((2, 5), tf.int32) for key in inputs})
    for weight in model.trainable_weights:
        is_gain = len(weight.shape) == 1 and not any(word in weight.name for word in ("bias", "beta"))
        weight.assign(is_gain + 0.2 * rng.standard_normal(weight.shape))
    forward = tf.function(lambda *tensors: {"last_hidden_state": model(dict(zip(inputs, tensors)))[0]})
    signature = [tf.TensorSpec((None, None), tf.int32, key) for key in inputs]
    tf2onnx.convert.from_function(forward, signature, opset=opset, output_path=str(folder / "model.onnx"))
