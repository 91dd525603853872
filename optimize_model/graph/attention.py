"""The neutral `core.Attention`.

Inputs: query (B, S, N*H); key and value, (B, L, G*H) or (B, G, L, H); bias (B|1, N|1, S|1, T|1); key mask (B, T); past
key and past value (B, G, P, H). The last four are optional. Outputs: (B, S, N*Hv), and with a past the two presents.
Attributes: `heads`, `kv_heads`; `scale`, `softcap`, `guarded` (see `Block`); `causal`, `window`, `fill` (see `Mask`);
and optionally `sinks`, a number for each head that joins its softmax as the score of a key whose value is 0.
"""

import onnx_ir as ir

from .nodes import attribute

QUERY, KEY, VALUE, BIAS, KEY_MASK, PAST_KEY, PAST_VALUE = range(7)


def is_grouped(node: ir.Node) -> bool:
    return attribute(node, "kv_heads") != attribute(node, "heads")


def is_plain(node: ir.Node) -> bool:
    """Whether the attributes ask for no more than multi-head attention over all keys."""
    return not is_grouped(node) and not any(attribute(node, name) for name in ("causal", "window", "softcap", "sinks"))
