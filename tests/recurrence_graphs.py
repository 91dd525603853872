"""Recurrences and short convolutions, spelled as exporters do. A near miss is one of these with a piece replaced."""

import numpy as np
from harness import feeds_for
from small_graphs import graph

KEY, VALUE, CHUNK = 8, 6, 5  # of four heads, which share their keys in pairs
SHORT = ({"B": 1, "S": 1}, {"B": 3, "S": 3}, {"B": 2, "S": CHUNK})

# (B,H,S,size) queries, keys and values, and (B,H,S) decays and rates, from one row of channels for each token.
OPERANDS = """
    q0, k0, v0, a, b = Split<axis = -1>(x, [16, 16, 24, 4, 4]);
    q1 = Reshape(q0, [0, 0, 2, 1, 8]); q2 = Expand(q1, [1, 1, 1, 2, 1]); q3 = Reshape(q2, [0, 0, 4, 8]);
    k1 = Reshape(k0, [0, 0, 2, 1, 8]); k2 = Expand(k1, [1, 1, 1, 2, 1]); k3 = Reshape(k2, [0, 0, 4, 8]);
    q4 = Transpose<perm = [0, 2, 1, 3]>(q3); k4 = Transpose<perm = [0, 2, 1, 3]>(k3);
    qq = Mul(q4, q4); qs = ReduceSum(qq, [-1]); qe = Add(qs, 1e-6); qr = Sqrt(qe); qn = Div(q4, qr); q = Mul(qn, 0.35);
    kk = Mul(k4, k4); ks = ReduceSum(kk, [-1]); ke = Add(ks, 1e-6); kr = Sqrt(ke); k = Div(k4, kr);
    v1 = Reshape(v0, [0, 0, 4, 6]); v = Transpose<perm = [0, 2, 1, 3]>(v1);
    step = Softplus(a); g0 = Mul(step, [-0.1, -0.5, -0.2, -0.05]); g = Transpose<perm = [0, 2, 1]>(g0);
    b1 = Sigmoid(b); beta = Transpose<perm = [0, 2, 1]>(b1);
"""
GATED_NORM = """
    o2 = Transpose<perm = [0, 2, 1, 3]>(o); oo = Mul(o2, o2); om = ReduceMean(oo, [-1]); oe = Add(om, 1e-3);
    root = Sqrt(oe); on = Div(o2, root); og = Mul(on, W6); open = Sigmoid(z); gate = Mul(z, open); y = Mul(og, gate);
"""
DELTA_STEP = """
    eg = Exp(g); eg1 = Unsqueeze(eg, [3]); s = Mul(past, eg1); kc = Transpose<perm = [0, 1, 3, 2]>(k);
    sk = Mul(s, kc); recalled = ReduceSum(sk, [2]); error = Sub(v, recalled); rate = Unsqueeze(beta, [3]);
    delta = Mul(error, rate); outer = Mul(kc, delta); y2 = Add(s, outer); o = MatMul(q, y2);
"""
_PADDING = """
    n = Shape<start = 1, end = 2>(x); over = Mod(n, [5]); under = Sub([5], over); more = Mod(under, [5]);
    pads = Concat<axis = 0>([0], more);
"""


def _in_chunks(*names):
    return "".join(
        f"{name}p = Pad({name}, pads, , [2]); {name}c = Reshape({name}p, [0, 0, -1, 5, {size}]);"
        for name, size in names
    )


def delta_chunks(count=1):
    """The loop over chunks is unrolled `count` times, and the triangular system is inverted as a series."""
    text = _PADDING + _in_chunks(("q", KEY), ("k", KEY), ("v", VALUE), ("g", 1), ("beta", 1))
    text += """
        cum = CumSum(gc, 3); row = Transpose<perm = [0, 1, 2, 4, 3]>(cum); gap = Sub(cum, row);
        seen = Where(causal, gap, -inf); pair = Exp(seen); kt = Transpose<perm = [0, 1, 2, 4, 3]>(kc);
        kb = Mul(kc, betac); vb = Mul(vc, betac); kkt = MatMul(kb, kt); full = Mul(kkt, pair);
        low = Trilu<upper = 0>(full, -1); a1 = Neg(low); a2 = MatMul(a1, a1); a3 = MatMul(a2, a1); a4 = MatMul(a3, a1);
        t1 = Add(a1, eye); t2 = Add(t1, a2); t3 = Add(t2, a3); inverse = Add(t3, a4);
        since = Exp(cum); kd = Mul(kb, since);
        u = MatMul(inverse, vb); w = MatMul(inverse, kd); qk = MatMul(qc, kt); within = Mul(qk, pair);
        qd = Mul(qc, since); total = Slice(cum, [-1], [5], [3]); left = Sub(total, cum); until = Exp(left);
        kl = Mul(kc, until); klt = Transpose<perm = [0, 1, 2, 4, 3]>(kl); whole = Exp(total); s0 = Identity(past);
    """
    for i in range(count):
        text += "".join(
            f"{name}_{i} = Gather<axis = 2>({name}, {i});" for name in ["u", "w", "within", "qd", "klt", "whole"]
        )
        text += f"""
            ws{i} = MatMul(w_{i}, s{i}); new{i} = Sub(u_{i}, ws{i}); far{i} = MatMul(qd_{i}, s{i});
            near{i} = MatMul(within_{i}, new{i}); out{i} = Add(far{i}, near{i}); kept{i} = Mul(s{i}, whole_{i});
            added{i} = MatMul(klt_{i}, new{i}); s{i + 1} = Add(kept{i}, added{i});
        """
    outputs = ", ".join(f"out{i}" for i in range(count))
    return text + f"all = Concat<axis = 2>({outputs}); o = Slice(all, [0], n, [2]); y2 = Identity(s{count});"


MAMBA_OPERANDS = """
    active = Tanh(x); c0, b0, x0, a, unread = Split<axis = -1>(active, [16, 16, 24, 4, 4]);
    c1 = Reshape(c0, [0, 0, 2, 1, 8]); c2 = Expand(c1, [1, 1, 1, 2, 1]); c = Reshape(c2, [0, 0, 4, 8]);
    b1 = Reshape(b0, [0, 0, 2, 1, 8]); b2 = Expand(b1, [1, 1, 1, 2, 1]); b = Reshape(b2, [0, 0, 4, 8]);
    u = Reshape(x0, [0, 0, 4, 6]);
"""
_SKIP = "skip = Mul(u, [[0.5], [-1.0], [2.0], [0.25]]); o = Add(read, skip); y = Mul(o, z);"
# Its constants are repeated over each head's state.
MAMBA_STEP = f"""
    a1 = Reshape(a, [0, 4, 1]); a2 = Add(a1, repeated_bias); a3 = Softplus(a2); dt = Unsqueeze(a3, [3]);
    g = Mul(dt, repeated_decay); eg = Exp(g); s = Mul(past, eg); br = Reshape(b, [0, 4, 1, 8]); db = Mul(dt, br);
    uc = Reshape(u, [0, 4, 6, 1]); outer = Mul(db, uc); y2 = Add(s, outer); cc = Reshape(c, [0, 4, 8, 1]);
    column = MatMul(y2, cc); read = Reshape(column, [0, 1, 4, 6]); {_SKIP}
"""
# The whole sequence is one chunk.
MAMBA_SCAN = f"""
    dt = Softplus(a); g = Mul(dt, [-0.1, -0.5, -0.2, -0.05]); dt1 = Unsqueeze(dt, [3]); v = Mul(u, dt1);
    gt = Transpose<perm = [0, 2, 1]>(g); cum = CumSum(gt, 2); column = Unsqueeze(cum, [3]); row = Unsqueeze(cum, [2]);
    gap = Sub(column, row); every = Exp(gap); pair = Trilu<upper = 0>(every);
    cb = Einsum<equation = "blhn,bshn->bhls">(c, b); m = Mul(cb, pair);
    near = Einsum<equation = "bhls,bshp->blhp">(m, v); since = Exp(cum);
    far = Einsum<equation = "blhn,bhpn,bhl->blhp">(c, past, since); read = Add(near, far);
    total = Slice(cum, [-1], [9223372036854775807], [2]); left = Sub(total, cum); until = Exp(left);
    added = Einsum<equation = "blhn,blhp,bhl->bhpn">(b, v, until); whole = Exp(total); whole1 = Unsqueeze(whole, [3]);
    kept = Mul(past, whole1); y2 = Add(kept, added); {_SKIP}
"""


def changed(text, changes):
    for old, new in (changes or {}).items():
        assert old in text, old
        text = text.replace(old, new)
    return text


def _layer(text, changes, state, batch="B", length="S", tokens=None, **trial):
    constants = {
        "causal": np.tri(CHUNK, dtype=bool),
        "eye": np.eye(CHUNK, dtype=np.float32),
        "repeated_bias": np.float32([0.1, -0.3, 0.2, 0.4])[:, None].repeat(VALUE, 1),
        "repeated_decay": -np.float32([0.1, 0.5, 0.2, 1])[:, None, None] * np.ones((VALUE, KEY), np.float32),
    }
    text = changed(text, changes)
    tokens = tokens or f"float[{batch},{length},64] x, float[{batch},{length},4,6] z"
    inputs = f"{tokens}, float[{batch},4,{state}] past"
    return graph(inputs, text, **trial, **{name: data for name, data in constants.items() if name in text})


def delta_layer(text, changes=None, **sizes):
    return _layer(OPERANDS + text + GATED_NORM, changes, f"{KEY},{VALUE}", **sizes)


def mamba_layer(text, changes=None, **sizes):
    return _layer(MAMBA_OPERANDS + text, changes, f"{VALUE},{KEY}", **sizes)


def feeds(model, sizes=SHORT):
    return [feeds_for(model, size) for size in sizes]


END = 2**63 - 1
_LAST = f"n = Shape<start = 2>(x); back = Neg(n); y = Slice(active, back, [{END}], [2]);"
CONV_CONTINUED = f"""
    joined = Concat<axis = -1>(past, x); y2 = Slice(joined, [-4], [{END}], [2]);
    c = Conv<group = 6, pads = [3, 3]>(joined, W6x1x4, W6); cut = Slice(c, [0], [-3], [2]);
    open = Sigmoid(cut); active = Mul(cut, open); {_LAST}
"""
CONV_STEP = f"""
    joined = Concat<axis = -1>(past, x); n = Shape<start = 2>(past); back = Neg(n);
    y2 = Slice(joined, back, [{END}], [2]); c = Conv<group = 6>(joined, W6x1x4); y = Slice(c, [-1], [{END}], [2]);
"""
CONV_PROMPT = f"""
    y2 = Slice(x, [-4], [{END}], [2]); c = Conv<group = 6, pads = [3, 3]>(x, W6x1x4);
    n = Shape<start = 2>(x); y = Slice(c, [0], n, [2]);
"""


def conv_layer(text, changes=None, *, length="S", kept=4):
    return graph(f"float[B,6,{length}] x, float[B,6,{kept}] past", changed(text, changes))
