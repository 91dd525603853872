"""The neutral `core.Experts`: each token's weighted sum of the feed-forward layers that were chosen for it.

Inputs: x, (T, H) or (B, S, H); the chosen experts (T, k), which differ within a row; their weights (T, k), none
negative; the first layers (E, I, H) and their biases (E, I); the second layers (E, H, I) and their biases (E, H). The
biases are optional. The result has the shape of x.

Attributes: `activation` (swish, relu, gelu, gelu-tanh or identity), with `alpha` for swish. If `gated`, the first
layers have 2I rows, a gate's and a linear half's in turn, and the hidden layer is
`activation(min(gate, limit)) * (clip(half, -limit, limit) + beta)`. `limit` is optional.
"""

X, CHOSEN, WEIGHTS, FIRST, FIRST_BIAS, SECOND, SECOND_BIAS = range(7)
