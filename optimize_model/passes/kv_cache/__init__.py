"""`--genai`: makes a decoder take the inputs that onnxruntime-genai feeds.

The mask of a prompt is padded on the right, and each later token appends a 1, so a row's sum is its length.
`positional` evaluates what the graph computes from positions alone, `positions` gives each row of a batch its own,
`shared_cache` puts past and present in one buffer, and `last_token` keeps the logits of each row's last real token.
`buffers` makes the buffer smaller, and `smoothing` prepares its keys and values for 8 bits.
"""

from .buffers import shrink_buffers
from .last_token import keep_last_real_token
from .prepare import CONTEXT_LENGTH, prepare

__all__ = ["CONTEXT_LENGTH", "keep_last_real_token", "prepare", "shrink_buffers"]
