"""Each measure, against figures that are worked out another way."""

import json

import numpy as np
import pytest
from harness import EXPORTS

from optimize_model.measure.loss import decisions, intervals, replies, tasks
from optimize_model.measure.loss.choosing import GraphDistance, tasks_of
from optimize_model.measure.loss.measurement import Measurement, OutputLoss
from optimize_model.models.export import Part
from optimize_model.models.settings import Settings

BERT, LLAMA = (Part(EXPORTS / f"{name}.onnx") for name in ("bert-optimum-eager-op14", "llama-optimum-sdpa-op18"))


def scored(kind, want, got, settings=None, **feeds):
    task = kind(BERT.signature, "y", settings or Settings())
    want, got = (side if isinstance(side, dict) else {"y": np.array(side, np.float32)} for side in (want, got))
    return task, task.scores(task.keep(feeds, want), feeds, got)


def figures(*arguments, **feeds):
    task, scores = scored(*arguments, **feeds)
    return {name: figure.value for name, figure in task.figures(scores).items()}


@pytest.mark.parametrize(
    ("part", "shapes", "kinds"),
    [
        (LLAMA, {"present.0.key": (1, 2, 5, 4), "logits": (1, 5, 9)}, [tasks.NextTokens]),
        (BERT, {"last_hidden_state": (1, 5, 8), "sentence_embedding": (1, 8)}, [tasks.Embeddings] * 2),
        (BERT, {"attentions": (1, 2, 5, 5), "logits": (1, 3)}, [tasks.Labels, tasks.Numbers]),
        (BERT, {"logits": (1, 1)}, [tasks.Ranking]),
        (BERT, {"start_logits": (1, 5), "end_logits": (1, 5)}, [decisions.Answers]),
        (BERT, {"logits": (1, 5, 3), "pred_boxes": (1, 5, 4)}, [decisions.Boxes]),
        (Part(EXPORTS / "vae_decoder-dynamo-sdpa-op18.onnx"), {"sample": (1, 3, 8, 8)}, [tasks.Images]),
        (Part(EXPORTS / "unet-torchscript-sdpa-op17.onnx"), {"sample": (1, 4, 8, 8)}, [tasks.Numbers]),
    ],
)
def test_every_output_gets_a_measure(part, shapes, kinds):
    outputs = {"label": np.ones(1, int)} | {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    assert list(map(type, tasks_of(part.signature, outputs, Settings()))) == [*kinds, decisions.Choices]


def test_kl_divergence_is_from_the_original_and_skips_padding():
    want, got = np.log([[[0.9, 0.1], [0.5, 0.5]]]), np.log([[[0.4, 0.6], [0.01, 0.99]]]) + 7
    expected = {"kl_divergence": 0.9 * np.log(0.9 / 0.4) + 0.1 * np.log(0.1 / 0.6), "same_next_token": 0}
    assert figures(tasks.NextTokens, want, got, attention_mask=np.array([[1, 0]])) == pytest.approx(expected, rel=1e-5)


def test_what_is_kept_does_not_follow_the_vocabulary_and_gives_nearly_the_whole_divergence():
    rng = np.random.default_rng(0)
    want = np.array([rng.permutation(-1.3 * np.log(np.arange(1, 50001))) for _ in range(20)])
    got = want + rng.normal(0, 0.2, want.shape)
    p, q = (np.exp(side) / np.exp(side).sum(1, keepdims=True) for side in (want, got))
    found = figures(tasks.NextTokens, want, got)["kl_divergence"]
    assert 0.85 < found / (p * np.log(p / q)).sum(1).mean() <= 1
    kept = tasks.NextTokens(BERT.signature, "y", Settings()).keep({}, {"y": want})
    assert sum(array.nbytes for array in kept.values()) < 20 * 9000


def test_probability_that_moves_to_an_unlikely_token_counts():
    want, got = np.zeros((2, 1, 2000))
    want[0, :1024] = got[0, :1024] = 40
    got[0, -1] = 40 + np.log(1024)
    assert figures(tasks.NextTokens, want, got)["kl_divergence"] == pytest.approx(np.log(2), rel=1e-4)


@pytest.mark.parametrize(("pooling", "cosine"), [({}, 0.6), ({"pooling_mode_cls_token": True}, 1)])
def test_embeddings_are_pooled_over_real_tokens_as_the_folder_says(pooling, cosine, tmp_path):
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(pooling))
    want, got, mask = [[[1, 0], [1, 0], [9, 9]]], [[[3, 0], [0, 4], [0, 0]]], np.array([[1, 1, 0]])
    found = figures(tasks.Embeddings, want, got, Settings((tmp_path,)), attention_mask=mask)
    assert found["cosine"] == pytest.approx(cosine)


def test_wrecked_tokens_are_a_flaw_even_if_their_mean_is_right():
    task, scores = scored(tasks.Embeddings, [[[1, 1], [1, -1]]], [[[1, -1], [1, 1]]])
    assert task.loss(scores).value == 0 and task.flaw(scores)


def test_neighbours_are_kept_by_a_rotation_and_lost_by_a_shuffle():
    vectors = np.random.default_rng(0).normal(size=(90, 8))
    assert figures(tasks.Embeddings, vectors, vectors[:, ::-1])["nearest_neighbours_kept"] == pytest.approx(1)
    assert figures(tasks.Embeddings, vectors, vectors[::-1])["nearest_neighbours_kept"] < 0.25


def test_labels_and_rankings_count_what_changed():
    assert figures(tasks.Labels, [[0, 1]] * 4, [[0, 9]] * 3 + [[1, 0]]) == {"labels_kept": 0.75}
    assert figures(tasks.Ranking, [[1], [2], [3]], [[2], [1], [3]])["pairs_kept_in_order"] == pytest.approx(2 / 3)


def test_the_expected_share_of_changed_labels_is_that_of_many_samples():
    rng = np.random.default_rng(0)
    want = rng.normal(0, 3, (20000, 2))
    task, scores = scored(tasks.Labels, want, want + rng.normal(0, 0.2, want.shape))
    assert task.expected_loss(scores) == pytest.approx(task.loss(scores).value, rel=0.15)


def test_psnr_is_relative_to_the_images_range_and_rms_to_the_outputs_own():
    image = np.resize([-1, 1], (1, 3, 4, 4))
    assert figures(tasks.Images, image, image + 0.02)["psnr_db"] == pytest.approx(40, abs=1e-3)
    assert figures(tasks.Numbers, 5 * image, 5 * image + 0.5)["relative_rms_error"] == pytest.approx(0.1)


def test_an_answer_ends_after_it_starts_and_lies_in_real_tokens():
    def answer(starts, ends):
        return {"start_logits": np.array([starts], np.float32), "end_logits": np.array([ends], np.float32)}

    want, mask = answer([0, 5, 0, 0], [0, 0, 5, 0]), np.array([[1, 1, 1, 0]])
    same, other = answer([0, 7, 0, 99], [6, 0, 5, 99]), answer([0, 5, 0, 0], [0, 6, 5, 0])
    found = [figures(decisions.Answers, want, got, attention_mask=mask)["same_answer"] for got in (same, other)]
    assert found == [1, 0]


@pytest.mark.parametrize(
    ("classes", "shift", "matched"),
    [([1, 0, 2], 0.05, 1), ([1, 0, 2], 0.1, 0), ([1, 1, 2], 0, 1 / 3), ([1, 2, 2], 0, 0.5)],
)
def test_boxes_match_by_class_and_overlap_in_any_order(classes, shift, matched):
    places = np.array([[[0.2, 0.2, 0.2, 0.2], [0.7, 0.7, 0.2, 0.2], [0.5, 0.5, 1, 1]]], np.float32)
    want = {"logits": 9 * np.eye(3)[None, [0, 1, 2]], "pred_boxes": places}
    got = {"logits": 9 * np.eye(3)[None, classes], "pred_boxes": places[:, [1, 0, 2]] + [shift, 0, 0, 0]}
    assert figures(decisions.Boxes, want, got)["boxes_matched"] == pytest.approx(matched)


def texts(*lines):
    return {replies.REPLIES: np.array(lines, object)}


def test_the_word_error_rate_is_over_all_words_and_ignores_case_and_punctuation():
    found = figures(replies.Transcripts, texts("The cat sat down.", "Yes", ""), texts("the cat, sat", "Yes sir", ""))
    assert found == pytest.approx({"word_error_rate": 2 / 6, "same_replies": 1 / 3})


def test_chrf_is_100_for_the_same_replies_and_blank_ones_are_a_flaw():
    lines = texts("Das Haus ist klein.", "Es regnet heute.", "Guten Morgen!")
    assert figures(replies.Replies, lines, lines) == {"chrf": 100, "same_replies": 1}
    task, scores = scored(replies.Replies, lines, texts("Das Haus ist klein.", "", " "))
    assert 0.4 < task.loss(scores).value < 0.7 and task.flaw(scores)


@pytest.mark.parametrize("is_counted", [False, True])
def test_an_interval_covers_the_true_mean_95_times_in_100_although_a_rows_units_err_together(is_counted):
    rng, rows, covered = np.random.default_rng(0), np.repeat(np.arange(40), 10), 0
    for _ in range(400):
        values = rng.normal(5, 1, 40)[rows] + rng.normal(0, 0.3, 400)
        low, high = intervals.mean(values > 5 if is_counted else values, rows).interval
        covered += low <= (0.5 if is_counted else 5) <= high
    assert 0.92 <= covered / 400 <= 0.98


def test_no_change_among_few_says_little_and_one_row_says_nothing():
    assert intervals.mean(np.zeros(10, bool), np.arange(10)).interval == pytest.approx((0, 0.2775), abs=1e-3)
    assert intervals.mean(np.array([1.0, 2.0]), np.zeros(2, int)).interval is None
    assert intervals.mean(np.array([9.0, 10, 11]), np.arange(3)).interval == pytest.approx((7.52, 12.48), abs=0.04)


def test_a_rankings_standard_error_is_the_spread_of_its_loss():
    rng, losses = np.random.default_rng(0), []
    for _ in range(200):
        want = rng.normal(size=(60, 1))
        task, scores = scored(tasks.Ranking, want, want + rng.normal(0, 0.5, want.shape))
        losses.append(task.loss(scores))
    assert np.mean([loss.error for loss in losses]) == pytest.approx(np.std([loss.value for loss in losses]), rel=0.25)


def test_a_detector_without_a_class_for_nothing_scores_each_class_by_itself(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"0": "cat", "1": "dog"}}))
    found = {"logits": np.array([[[0.2, -5], [-0.2, -5]]]), "pred_boxes": np.full((1, 2, 4), 0.5)}
    assert figures(decisions.Boxes, found, found, Settings((tmp_path,)))["boxes"] == 1


def test_a_graphs_distance_weighs_each_output_by_what_is_negligible_in_it():
    kinds = {"a": tasks.Ranking, "b": tasks.Numbers}
    distance = GraphDistance([kind(BERT.signature, name, Settings()) for name, kind in kinds.items()])
    want, got = {"a": np.ones(1), "b": np.ones(1)}, {"a": np.ones(1) + 0.1, "b": np.ones(1) + 0.1}
    assert distance({}, want, got) == pytest.approx(0.01 * (1 + tasks.Ranking.negligible / tasks.Numbers.negligible))


def test_a_search_keeps_a_margin_that_grows_with_the_spread():
    def cautious(errors):
        task = tasks.Images(BERT.signature, "y", Settings())
        scores = {"row": np.arange(4), "distance": np.array(errors) * 1e-4, "label": np.full(4, None)}
        return Measurement([OutputLoss.of(task, scores)], "data", "").cautious_share(40)

    assert [cautious([1, 1, 1, 1]), cautious([0, 0, 0, 4])] == pytest.approx([1 / 0.95, 2])


def test_differences_within_a_row_that_cancel_do_not_widen_the_interval():
    assert intervals.mean(np.array([1.0, 3, 0, 4]), np.array([0, 0, 1, 1])).interval == (2, 2)
