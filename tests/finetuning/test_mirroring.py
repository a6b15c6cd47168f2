"""Fine-tuning mirrors images only where that keeps their class, and validates on none that it has seen."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from tests.finetuning.test_workflow import interrupted_in
from veles_lite.finetuning import mirroring
from veles_lite.finetuning.mirroring import judge
from veles_lite.snapshots.container import read

FLIP = ["random_horizontal_flip"]


def write_wedges(rng, directions, count=24):
    """A folder for each direction, with bright wedges that point that way."""
    rows, columns = np.mgrid[:12, :12]
    for direction in directions:
        (folder := Path("wedges", direction)).mkdir(parents=True)
        for number in range(count):
            row, column = rng.integers(5, 8), rng.integers(1, 4)
            wedge = (2 * np.abs(rows - row) <= columns - column) & (columns < column + 8)
            wedge = np.rot90(wedge, ["left", "down", "right", "up"].index(direction))
            pixels = rng.integers(30, size=(12, 12, 3)) + 200 * wedge[..., None]
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")


@pytest.mark.parametrize(("directions", "is_mirrored"), [(("left", "right"), False), (("up", "down"), True)])
def test_the_measurement_decides_says_so_and_is_not_repeated(finetune, rng, directions, is_mirrored):
    write_wedges(rng, directions)
    words, settings = ("--data", "wedges"), {"epochs": 2, "image_size": 12, "minibatch_size": 16}
    outcome = finetune(*words, **settings)
    assert ("Images are mirrored at random" if is_mirrored else "Images are not mirrored") in outcome.err
    assert f"set root.finetune.mirror={not is_mirrored}." in outcome.err
    expected = outcome.results["weights_sha256"]
    with interrupted_in(5):
        assert finetune(*words, "--out", "run", **settings).code == 130
    with mock.patch.object(mirroring, "measure", side_effect=AssertionError):
        assert finetune(*words, "-w", "run", **settings).results["weights_sha256"] == expected
        for mirror, augmentation in ((True, FLIP), (False, [])):
            for given in ({"mirror": mirror}, {"augmentation": augmentation}):
                digest = finetune(*words, **settings, **given).results["weights_sha256"]
                assert (digest == expected) == (mirror == is_mirrored)


def test_the_measurement_reads_only_some_training_images(finetune, rng):
    write_wedges(rng, ("left", "right"), count=80)
    with mock.patch.object(mirroring, "_sample_each_class", wraps=mirroring._sample_each_class) as spy:
        assert "of 128 training images" in finetune("--data", "wedges", "--dry-run", "exec").err
    (loader,) = spy.call_args.args
    assert set(mirroring._sample_each_class(loader)) < set(loader.schedule_.members[2])


def features(rng, steady, turning, count=30):
    """Return features of images and of their mirror images. Mirroring negates the `turning` class means."""
    labels = np.arange(count * len(steady)) % len(steady)
    parts = [
        np.array(means, float)[labels] + rng.normal(0, 0.3, (len(labels), 12)) for means in (steady, turning)
    ]
    return parts[0] + 0.01 * parts[1], parts[0] - 0.01 * parts[1], labels


def test_one_pair_of_mirror_images_among_many_classes_is_found(rng):
    steady, turning = 2 * np.eye(12), np.zeros((12, 12))
    assert judge(*features(rng, steady, turning)).keeps_class
    steady[1], turning[:2, 0] = steady[0], (2, -2)
    verdict = judge(*features(rng, steady, turning))
    assert not verdict.keeps_class and "a linear classifier" in verdict.reason


def test_classes_that_the_features_cannot_tell_apart_show_nothing(rng):
    verdict = judge(*features(rng, np.zeros((2, 12)), np.zeros((2, 12))))
    assert not verdict.keeps_class and "do not show" in verdict.reason


def test_the_closed_form_is_a_regression_without_the_sample(rng):
    rows, others, targets = rng.normal(size=(3, 9, 4))
    scores = mirroring._held_out_scores(rows @ rows.T, others @ rows.T, targets)
    x, asked = (np.column_stack([each, np.ones(9)]) for each in (rows, others))
    weights = np.linalg.solve(x[1:].T @ x[1:] + mirroring._RIDGE * np.eye(5), x[1:].T @ targets[1:])
    np.testing.assert_allclose(scores[0], asked[0] @ weights)


@pytest.mark.parametrize("route", ["weights", "--start-from"])
def test_a_second_run_validates_on_nothing_that_the_first_was_trained_on(finetune, rng, route):
    def sets_of(run):
        files = sorted(Path("photos").glob("*/*"))
        return dict(zip(files, read(run).data["sets"].tolist(), strict=True))

    assert finetune("--out", "first", epochs=1, validation_ratio=0.3).code == 0
    before = sets_of("first")
    for number, colour in enumerate(("red", "green", "blue") * 6):
        Image.fromarray(rng.integers(256, size=(20, 24, 3), dtype=np.uint8)).save(
            f"photos/{colour}/0{number}.png"
        )
    words, settings = ((), {"weights": "first"}) if route == "weights" else ((route, "first"), {})
    outcome = finetune("--out", "second", "-r", 1, *words, epochs=1, validation_ratio=0.3, **settings)
    assert outcome.code == 0 and "stay out of validation" in outcome.err
    held_out = [file for file, kind in sets_of("second").items() if kind == 1]
    assert len(held_out) > 5 and all(before.get(file) != 2 for file in held_out)
