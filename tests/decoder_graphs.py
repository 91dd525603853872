"""One-layer decoders and a Whisper in the notation of `small_graphs`, and greedy generation as the original does it."""

import json

import numpy as np
import onnx
from attention_graphs import CAUSAL, DOTS, REAL, SOFTMAX, heads, hiding, repeated
from harness import session_of
from small_graphs import graph

VOCABULARY, END = 40, 2
OUTPUTS = {"y": "logits", "y1": "present_key", "y2": "present_value"}
EMBEDDED = f"x = Gather(W{VOCABULARY}x32, input_ids);"
PLAIN = REAL + CAUSAL + "seen = And(earlier, real);" + hiding("seen")
WINDOWED = (
    REAL + CAUSAL + "seen = And(earlier, real); near = Greater(ahead, -3); kept = And(seen, near);" + hiding("kept")
)
GIVEN = {"inputs": "int64[B,S] position_ids, ", "embed": EMBEDDED + "positions = Identity(position_ids);"}
# Like LongRoPE: all angles change once the text is long.
STRETCH = "top = ReduceMax(positions); long = Greater(top, 39); stretch = Where(long, 0.5, 1.0);"
# The position of each new token, (1, S): from the cache's length, as exports without position_ids have it.
COUNTED = """
    past_shape = Shape(past_key); ids_shape = Shape(input_ids); start = Gather(past_shape, 2)
    count = Gather(ids_shape, 1); end = Add(start, count); places = Range(start, end, 1)
    positions = Unsqueeze(places, [0]);
"""


def rope(size=16, stretch="stretch = Identity(1.0);"):
    """Turns q_flat and k_flat into q and k_new."""
    half = size // 2
    angles = f"""{stretch} floats = Cast<to=1>(positions); far = Mul(floats, stretch); each = Unsqueeze(far, [1, 3])
        angles = Mul(each, P{half}); both = Concat<axis=-1>(angles, angles); cos = Cos(both); sin = Sin(both);"""
    return angles + "".join(
        f"""{x}_a, {x}_b = Split<axis=-1>({x}_flat, [{half}, {half}]); {x}_minus = Neg({x}_b)
        {x}_swapped = Concat<axis=-1>({x}_minus, {x}_a); {x}_cos = Mul({x}_flat, cos)
        {x}_sin = Mul({x}_swapped, sin); {result} = Add({x}_cos, {x}_sin);"""
        for x, result in (("q", "q"), ("k", "k_new"))
    )


def named(model, names):
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        node.input[:], node.output[:] = ([names.get(name, name) for name in side] for side in (node.input, node.output))
    return model


def _projected(size, rest="y = MatMul(mixed, W32x40)"):
    return f"""{SOFTMAX} o = MatMul(p, v); ot = Transpose<perm=[0,2,1,3]>(o); merged = Reshape(ot, [0, 0, {4 * size}])
        attended = MatMul(merged, W{4 * size}x32); mixed = Add(attended, x); {rest}"""


def decoder(scores=PLAIN, *, turn="", size=16, inputs="", embed=EMBEDDED, mask=True, opset=18, groups=2, **rest):
    """Four heads in `groups`. `turn` makes q and k_new of q_flat and k_flat."""
    caches = f"float[B,{groups},P,{size}] past_key, float[B,{groups},P,{size}] past_value"
    query, key = ("q_flat", "k_flat") if turn else ("q", "k_new")
    body = embed + heads(query, 4, size=size) + heads(key, groups, size=size) + heads("v_new", groups, size=size)
    body += turn
    body += "y1 = Concat<axis=2>(past_key, k_new); y2 = Concat<axis=2>(past_value, v_new);"
    body += (
        repeated("k", "y1", groups, size) + repeated("v", "y2", groups, size) + DOTS + scores + _projected(size, **rest)
    )
    tokens = "int64[B,S] input_ids, " + "int64[B,T] attention_mask, " * mask
    return named(graph(tokens + inputs + caches, body, opset), OUTPUTS)


def hybrid(recurrent=False, counted=False):
    """A short convolution before the attention, and perhaps a running sum. The ports are transformers'."""
    inputs = "float[B,32,3] conv_state, " + "float[B,1,1,32] recurrent_state, " * recurrent + "int64 count, "
    embed = f"""word = Gather(W{VOCABULARY}x32, input_ids); columns = Transpose<perm=[0,2,1]>(word)
        joined = Concat<axis=2>(conv_state, columns); y3 = Slice(joined, [-3], [999], [2]); y5 = Add(count, 1)
        mixed_in = Conv<group=32>(joined, W32x1x4); rows = Transpose<perm=[0,2,1]>(mixed_in);"""
    if recurrent:
        embed += """before = Squeeze(recurrent_state, [1]); sums = CumSum(rows, 1); total = Add(sums, before)
            last = Slice(total, [-1], [999], [1]); y4 = Unsqueeze(last, [1])
            bent = Tanh(total); x = Add(bent, word);"""
    else:
        embed += f"shift = Cast<to=1>({'count' if counted else 0}); x = Add(rows, shift);"
    ports = {"conv_state": "y3", "recurrent_state": "y4", "count": "y5"}
    names = {name: f"input.cache.layers.0.{name}" for name in ports}
    names |= {output: f"output.cache.layers.0.{name}" for name, output in ports.items()}
    return named(decoder(inputs=inputs, embed=embed), names)


def export(folder, model, **config):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model if isinstance(model, onnx.ModelProto) else onnx.load(model), folder / "model.onnx")
    (folder / "config.json").write_text(json.dumps({"eos_token_id": END} | config))
    return folder


def whisper(folder, frames=3000):
    """Optimum's three files. As there, the decoder with a past has no causal mask."""
    encoder = "c = Conv<strides=[2]>(input_features, W32x4x2); t = Tanh(c); y = Transpose<perm=[0,2,1]>(t)"
    first = heads("y1", source="encoder_hidden_states") + heads("y2", source="encoder_hidden_states")
    first += "y = Gather(W40x40, input_ids)"
    step = f"""{COUNTED} word = Gather(W40x32, input_ids); place = Gather(W100x32, positions); x = Add(word, place);
        {heads("q") + heads("k_new") + heads("v_new")}
        y1 = Concat<axis=2>(past_key, k_new); y2 = Concat<axis=2>(past_value, v_new); k = Identity(y1); v = Identity(y2)
        {DOTS} s = Mul(dots, 0.3); {_projected(8, heads("asked", source="mixed"))}
        keys_t = Transpose<perm=[0,1,3,2]>(past_encoder_key); match = MatMul(asked, keys_t)
        shares = Softmax<axis=-1>(match); heard = MatMul(shares, past_encoder_value)
        heard_t = Transpose<perm=[0,2,1,3]>(heard); sound = Reshape(heard_t, [0, 0, 32]); loud = Mul(sound, 9.0)
        final = Add(loud, mixed); y = MatMul(final, W32x40)"""
    caches = "float[B,4,P,8] past_key, float[B,4,P,8] past_value"
    cross = "float[B,4,E,8] past_encoder_key, float[B,4,E,8] past_encoder_value"
    files = {
        "encoder_model": named(graph(f"float[B,4,{frames}] input_features", encoder), {"y": "last_hidden_state"}),
        "decoder_model": named(
            graph("int64[B,S] input_ids, float[B,E,32] encoder_hidden_states", first),
            {"y": "logits", "y1": "present.0.encoder.key", "y2": "present.0.encoder.value"},
        ),
        "model": named(graph(f"int64[B,S] input_ids, {caches}, {cross}", step), OUTPUTS),
    }
    export(folder, files.pop("model"))
    for name, model in files.items():
        onnx.save(model, folder / f"{name}.onnx")
    return folder


def empty_caches(session, rows=1, tokens=0):
    pasts = (spec for spec in session.get_inputs() if "past" in spec.name)
    return {
        spec.name: np.zeros((rows, spec.shape[1], tokens, spec.shape[3]), "f2" if "16" in spec.type else "f4")
        for spec in pasts
    }


def greedy(model, prompt, steps):
    """The tokens and their logits, each from a run on the whole text: no cache, batch or padding can go wrong."""
    session, text, logits = session_of(model), list(prompt), []
    for _ in range(steps):
        ids = np.array([text])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(len(text))[None]}
        feeds = {spec.name: (feeds | empty_caches(session))[spec.name] for spec in session.get_inputs()}
        logits.append(session.run(["logits"], feeds)[0][0, -1])
        text.append(int(logits[-1].argmax()))
    return text[len(prompt) :], np.array(logits)
