"""What --genai does to a decoder's graph. Each result generates for a padded batch, with its caches bound in place."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from attention_graphs import REAL, hiding
from decoder_graphs import CAUSAL, COUNTED, GIVEN, STRETCH, WINDOWED, decoder, empty_caches, greedy, rope
from harness import EXPORTS, rewritten, session_of

from optimize_model.errors import OptionError

PROMPTS, STEPS = ([5, 9, 3, 7, 11, 4, 8], [6], [12, 3, 3, 20]), 8
SECOND_TURN, CAPACITY = ([4], [9, 9, 7], [30, 5]), 20
MASKED = REAL + CAUSAL + "seen = And(earlier, real);"


def turns_of(texts):
    """What each run adds to each row: the prompts, single tokens, and at last a second turn of uneven lengths."""
    steps = [[[text[step]] for text in texts] for step in range(STEPS - 1)]
    return [PROMPTS, *steps, SECOND_TURN]


def generated_logits(model, turns, *, whole_mask=False):
    """(rows, turns, vocabulary). A buffer starts full of junk, which nothing may read."""
    session = session_of(model)
    names = {spec.name for spec in session.get_inputs()}
    shares = any("max_sequence_length" in spec.shape for spec in session.get_inputs())
    caches = empty_caches(session, len(turns[0]), CAPACITY * shares)
    caches = {name: ort.OrtValue.ortvalue_from_numpy(cache + 7) for name, cache in caches.items()}
    mask, found = np.zeros((len(turns[0]), 0), np.int64), []
    for turn in turns:
        real = np.arange(max(map(len, turn))) < np.array([[len(tokens)] for tokens in turn])
        ids, mask = np.zeros(real.shape, np.int64), np.concatenate([mask, real], axis=1)
        ids[real] = np.concatenate(turn)
        positions = ((mask.cumsum(axis=1) - 1) * mask)[:, -ids.shape[1] :]
        fed = np.pad(mask, [(0, 0), (0, CAPACITY - mask.shape[1])]) if whole_mask else mask
        feeds, binding = {"input_ids": ids, "attention_mask": fed, "position_ids": positions}, session.io_binding()
        for name in names & feeds.keys():
            binding.bind_cpu_input(name, np.ascontiguousarray(feeds[name]))
        binding.bind_output("logits")
        for name, cache in caches.items():
            binding.bind_ortvalue_input(name, cache)
            present = name.replace("past_key_values", "past").replace("past", "present")
            binding.bind_ortvalue_output(present, cache) if shares else binding.bind_output(present)
        session.run_with_iobinding(binding)
        logits, *presents = binding.get_outputs()
        caches = caches if shares else dict(zip(caches, presents))
        found.append(logits.numpy())
    assert {logits.shape[1] for logits in found} == {1}
    return np.concatenate(found, axis=1)


def generating(model, tolerance=2e-5, source=None, whole_mask=False, **options):
    result = rewritten(source or model, genai=True, context_length=64, **options)
    texts, expected = zip(*(greedy(model, prompt, STEPS) for prompt in PROMPTS))
    after = [greedy(model, [*row[0], *row[1][:-1], *row[2]], 1)[1] for row in zip(PROMPTS, texts, SECOND_TURN)]
    found = generated_logits(result.model, turns_of(texts), whole_mask=whole_mask)
    np.testing.assert_allclose(found, np.hstack([expected, after]), rtol=0, atol=tolerance * np.abs(expected).max())
    return result


def is_shared(result):
    assert ("kv-buffer-shared" in result.codes) != ("kv-cache-copied" in result.codes)
    return "kv-buffer-shared" in result.codes


def why_copied(result):
    return result.notes[result.codes.index("kv-cache-copied")]


def biased(bias):
    return f"{MASKED} {bias} tilted = Add(dots, tilt); hidden = Where(seen, 0.0, -1e30); s = Add(tilted, hidden);"


@pytest.mark.parametrize("name", ["gpt2-optimum-eager-op14", "llama-optimum-sdpa-op18", "gemma2-optimum-eager-op18"])
def test_an_export_has_little_left_but_its_products(name):
    result = generating(onnx.load(EXPORTS / f"{name}.onnx"))
    attentions = [node for node in result.model.graph.node if node.op_type == "GroupQueryAttention"]
    assert is_shared(result)
    assert [(node.input[1], node.input[10]) for node in attentions] == [("", "")] * 2  # packed, and with no bias
    assert not {"RotaryEmbedding", "Cos", "Where", "Concat", "Split"} & set(result.ops)


STANDARD_ROPE = """
    floats = Cast<to=1>(positions); each = Unsqueeze(floats, [2]); angles = Mul(each, P8)
    cos = Cos(angles); sin = Sin(angles)
    q = RotaryEmbedding(q_flat, cos, sin); k_new = RotaryEmbedding(k_flat, cos, sin);
"""
ROPES = {
    "given positions": (lambda: decoder(turn=rope(), **GIVEN), 0),
    "counted positions": (lambda: decoder(turn=COUNTED + rope()), 0),
    "the standard operator": (lambda: decoder(turn=STANDARD_ROPE, opset=23, **GIVEN), 0),
    "too few columns for the kernel": (lambda: decoder(turn=COUNTED + rope(8), size=8), 2),
    "a head size that needs padding": (lambda: decoder(turn=COUNTED + rope(12), size=12), 2),
    "angles that follow the length": (lambda: decoder(turn=rope(stretch=STRETCH), **GIVEN), 2),
    "on the queries alone": (lambda: decoder(turn=rope().replace("k_sin);", "k_flat);"), **GIVEN), 1),
}


@pytest.mark.parametrize("case", ROPES)
def test_rope_moves_into_the_attention_where_it_is_a_table_of_positions(case):
    make, left = ROPES[case]
    result = generating(make())
    assert (is_shared(result), result.ops["RotaryEmbedding"]) == (True, left)


ALIBI = "far = Cast<to=1>(ahead); tilt = Mul(far, P4x1x1);"
SHARING = {
    "a window": lambda: decoder(WINDOWED),
    "ALiBi": lambda: decoder(biased(ALIBI)),
    "a table of counted positions": lambda: decoder(
        embed=COUNTED + "word = Gather(W40x32, input_ids); place = Gather(W30x32, positions); x = Add(word, place);"
    ),
}


@pytest.mark.parametrize("case", SHARING)
def test_each_row_of_a_shared_buffer_has_its_own_positions(case):
    tokens = 30 if "table" in case else 64
    result = generating(SHARING[case]())
    context = {entry.key: entry.value for entry in result.model.metadata_props}["optimize_model.context_length"]
    assert (is_shared(result), context, result.ops["ConstantOfShape"]) == (True, str(tokens), 0)


PEEK = "m = ReduceMax<keepdims=0>(y2); z = Mul(m, 0.0); more = Add(mixed, z); y = MatMul(more, W32x40)"
COPYING = {
    "reads the cache": (lambda: decoder(rest=PEEK), {}),
    "depends on more than the mask": (
        lambda: decoder(biased("size = ReduceMean(x, [2]); tilt = Unsqueeze(size, [1]);")),
        {},
    ),
    "does not go straight into a fused attention": (lambda: decoder(turn=COUNTED + rope()), {"disable": ["attention"]}),
}


@pytest.mark.parametrize("reason", COPYING)
def test_a_cache_that_cannot_be_shared_is_copied_and_the_report_says_why(reason):
    make, options = COPYING[reason]
    assert reason in why_copied(generating(make(), **options))


@pytest.mark.parametrize(
    ("scores", "reason"),
    [
        (REAL + hiding("real"), "is not causal"),
        (biased("place = Cast<to=1>(row); bent = Mul(place, place); tilt = Mul(bent, P4x1x1);"), "than distances"),
    ],
    ids=["bidirectional", "absolute bias"],
)
def test_attention_that_a_buffer_would_change_keeps_its_copy(scores, reason):
    result = rewritten(decoder(scores), genai=True)
    assert reason in why_copied(result)
    assert not any("max_sequence_length" in spec.shape for spec in session_of(result.model).get_inputs())


def test_the_mask_may_be_as_long_as_the_buffer_as_for_cuda_graphs():
    generating(decoder(turn=COUNTED + rope()), whole_mask=True)


def test_cuda_shares_a_buffer_only_in_float16():
    assert not is_shared(rewritten(decoder(), "cuda", genai=True))
    assert is_shared(rewritten(decoder(), "cuda", genai=True, float16=True))


@pytest.mark.parametrize("groups", [1, 2])
def test_a_float16_cache_that_is_widened_for_its_attention_is_shared(groups):
    model = decoder(groups=groups)
    for value in (*model.graph.input[2:], *model.graph.output[1:]):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    nodes, make = [], onnx.helper.make_node
    for node in model.graph.node:
        if node.op_type == "Concat":
            nodes.append(make("Cast", [node.input[1]], [f"{node.input[1]}_half"], to=onnx.TensorProto.FLOAT16))
            node.input[1] += "_half"
        elif node.input[0].startswith("present"):
            nodes.append(make("Cast", [node.input[0]], [f"{node.input[0]}_wide"], to=onnx.TensorProto.FLOAT))
            node.input[0] += "_wide"
        nodes.append(node)
    model.graph.CopyFrom(
        onnx.helper.make_graph(nodes, "g", model.graph.input, model.graph.output, model.graph.initializer)
    )
    assert is_shared(generating(model, 5e-3))


def test_a_model_that_appends_in_place_already_is_taken_as_it_is():
    model = decoder(turn=rope(), **GIVEN)
    first = rewritten(model, genai=True, context_length=64)
    second = generating(model, source=first.model)
    assert (is_shared(second), second.ops) == (True, first.ops)


def test_grouped_attention_that_counts_the_slots_of_its_cache_keeps_its_copy():
    model = decoder()
    assert not is_shared(generating(model, source=rewritten(model).model))


def test_logits_that_were_cut_to_the_last_position_become_those_of_the_last_real_token():
    model = decoder()
    cut = rewritten(model, last_token_logits=True)
    assert "last-logits-padding" in cut.codes
    generating(model, source=cut.model)


def test_the_work_after_the_last_attention_is_done_for_one_token():
    result = generating(decoder())
    kinds = [node.op_type for node in result.model.graph.node]
    assert "MatMul" not in kinds[kinds.index("GroupQueryAttention") : kinds.index("GatherND")]


def test_quantized_projections_are_packed_with_the_same_numbers():
    packed, apart = (
        rewritten(decoder(), genai=True, quantize="int8", disable=names) for names in ([], ["pack-projections"])
    )
    turns = turns_of([range(STEPS)] * len(PROMPTS))
    assert apart.ops["MatMulIntegerToFloat"] - packed.ops["MatMulIntegerToFloat"] == 2
    np.testing.assert_allclose(generated_logits(packed.model, turns), generated_logits(apart.model, turns), atol=1e-4)


def test_projections_that_something_else_reads_are_not_packed():
    result = generating(decoder(rest="a = Concat<axis=2>(mixed, v_new_raw); y = MatMul(a, W64x40)"))
    assert all(result.inputs("GroupQueryAttention")[:3])


def test_an_input_that_genai_cannot_feed_is_named():
    with pytest.raises(OptionError, match="nothing to feed its input 'gain'"):
        rewritten(decoder(inputs="float[1] gain, "), genai=True)
