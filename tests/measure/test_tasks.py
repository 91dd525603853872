import numpy as np
import pytest
from harness import EXPORTS

from optimize_model.measure import tasks
from optimize_model.models.signature import read_signature
from optimize_model.storage import load_model


def task(export, **shapes):
    signature = read_signature(load_model(EXPORTS / f"{export}.onnx"))
    return tasks.task_of(signature, {name: np.ones(shape, np.float32) for name, shape in shapes.items()})


def figures(found, want, got, **feeds):
    return found.figures(found.scores(*(found.units(feeds, np.array(side, np.float32)) for side in (want, got))))


@pytest.mark.parametrize(
    ("export", "shapes", "kind"),
    [
        ("llama-optimum-sdpa-op18", {"present.0.key": (1, 2, 5, 4), "logits": (1, 5, 9)}, tasks.NextTokens),
        ("bert-optimum-eager-op14", {"last_hidden_state": (1, 5, 8)}, tasks.Embeddings),
        ("bert-optimum-eager-op14", {"logits": (1, 3)}, tasks.Labels),
        ("bert-optimum-eager-op14", {"logits": (1, 1)}, tasks.Ranking),
        ("vae_decoder-dynamo-sdpa-op18", {"sample": (1, 3, 8, 8)}, tasks.Images),
        ("unet-torchscript-sdpa-op17", {"sample": (1, 4, 8, 8)}, tasks.Numbers),
    ],
)
def test_the_measure_follows_from_the_model(export, shapes, kind):
    assert type(task(export, **shapes)) is kind


def test_kl_divergence_is_from_the_original_and_skips_padding():
    found = task("llama-optimum-sdpa-op18", logits=(1, 2, 2))
    want, got = np.log([[[0.9, 0.1], [0.5, 0.5]]]), np.log([[[0.4, 0.6], [0.01, 0.99]]]) + 7
    expected = {"kl_divergence": 0.9 * np.log(0.9 / 0.4) + 0.1 * np.log(0.1 / 0.6), "same_next_token": 0}
    assert figures(found, want, got, attention_mask=np.array([[1, 0]])) == pytest.approx(expected, rel=1e-5)


def test_embeddings_are_means_over_real_tokens():
    found = task("bert-optimum-eager-op14", last_hidden_state=(1, 3, 2))
    want, got = [[[1, 0], [1, 0], [9, 9]]], [[[3, 0], [0, 4], [0, 0]]]
    assert figures(found, want, got, attention_mask=np.array([[1, 1, 0]]))["cosine"] == pytest.approx(0.6)


def test_neighbours_are_kept_by_a_rotation_and_lost_by_a_shuffle():
    found, vectors = task("bert-optimum-eager-op14", embedding=(1, 8)), np.random.default_rng(0).normal(size=(90, 8))
    assert figures(found, vectors, vectors[:, ::-1])["nearest_neighbours_kept"] == 1
    assert figures(found, vectors, vectors[::-1])["nearest_neighbours_kept"] < 0.25


def test_labels_and_rankings_count_what_changed():
    labels, ranking = (task("bert-optimum-eager-op14", logits=(1, width)) for width in (2, 1))
    assert figures(labels, [[0, 1]] * 4, [[0, 9]] * 3 + [[1, 0]]) == {"labels_kept": 0.75}
    assert figures(ranking, [[1], [2], [3]], [[2], [1], [3]])["pairs_kept_in_order"] == pytest.approx(2 / 3)


def test_psnr_is_relative_to_the_images_range():
    found, image = task("vae_decoder-dynamo-sdpa-op18", sample=(1, 3, 4, 4)), np.resize([-1, 1], (1, 3, 4, 4))
    assert figures(found, image, image + 0.02)["psnr_db"] == pytest.approx(40, abs=1e-3)
    assert found.as_option(found.from_option(35)) == pytest.approx(35)
