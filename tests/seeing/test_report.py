import base64
import io
import json
import pickle

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import precision_recall_fscore_support
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.seeing.helpers import chromium, page_in, parse
from tests.support import device_for
from tests.training.nets import Probe, blobs, results_of, trained, workflow_of
from tests.training.test_hand_linked import by_hand
from veles_lite.error import ConfigError, UserError
from veles_lite.loader import TEST
from veles_lite.opencl.buffers import Mirror
from veles_lite.report import Reporter, TensorBoardLogger
from veles_lite.report.charts import BOTTOM, LEFT, RIGHT, TOP, Series, chart
from veles_lite.snapshots import resume, save_snapshot
from veles_lite.workflow import Workflow

NUMPY = device_for("numpy")
CONV = [{"type": "conv_relu", "n_kernels": 4, "kx": 3, "ky": 3}, {"type": "softmax"}]
NAMES = ["$x_1$", "<script>document.title='run'</script>", 'a"><img src=x> & {{ 7*7 }}']


def reported(workflow, folder, device=NUMPY, **settings):
    Reporter(workflow, folder=folder, **settings)
    trained(workflow, device)
    return page_in(folder)


def pixels(image):
    return np.array(Image.open(io.BytesIO(base64.b64decode(image.attributes["src"].partition(",")[2]))))


def metrics_in(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def images(**settings):
    arrays = blobs((6, 6), noise=4, test=90, **settings)
    return {k: (v * 16 + 128).clip(0, 255).astype(np.uint8) if k[0] == "x" else v for k, v in arrays.items()}


def watch_test(workflow):
    """Collects the net's output for the test set."""
    loader = workflow.loader

    def look():
        is_test = loader.minibatch_class == TEST
        return np.array(workflow.evaluator.output)[: loader.minibatch_size if is_test else 0]

    return workflow.link_after_step(Probe(workflow, look))


def interrupt_at(workflow, step):
    def look():
        if workflow.loader.run_calls == step:
            raise KeyboardInterrupt

    workflow.link_after_step(Probe(workflow, look))


def test_the_figures_and_mistakes_are_those_of_the_net(tmp_path, device, monkeypatch):
    monkeypatch.setattr("veles_lite.znicz.training.scoring._MAX_STEPS", 4)  # The test set has 6 steps.
    arrays = images()
    workflow = workflow_of(CONV, arrays)
    probe = watch_test(workflow)
    page = reported(workflow, tmp_path, device)
    output, true = np.concatenate(probe.seen), arrays["y_test"]
    predicted = output.argmax(axis=1)

    matrix = [[str(((true == a) & (predicted == b)).sum()) for b in range(3)] for a in range(3)]
    assert [row[1:] for row in page["confusion"].rows()[1:]] == matrix
    scores = precision_recall_fscore_support(true, predicted, zero_division=np.nan)
    assert [row[1:] for row in page["classes"].rows()[1:]] == [
        [*("–" if np.isnan(share) else f"{share:.1%}" for share in shares), str(count)]
        for *shares, count in zip(*scores, strict=True)
    ]
    wrong = np.flatnonzero(predicted != true)
    worst = wrong[np.argsort(-output.max(axis=1)[wrong], kind="stable")][:24]
    assert len(wrong) > 24
    for sample, figure in zip(worst, page["mistakes"].all("figure"), strict=True):
        assert figure.text == f"{true[sample]} taken for {predicted[sample]}{output[sample].max():.1%}"
        np.testing.assert_array_equal(pixels(figure.all("img")[0]), arrays["x_test"][sample])
    for weights, image in zip(workflow.forwards[0].weights.mem, page["filters"].all("img"), strict=True):
        assert np.abs(pixels(image).ravel() - (weights / np.abs(weights).max() + 1) * 127.5).max() < 0.51
    assert page["layers"].rows()[1][:4] == ["conv_relu_1", "ConvRELU", "4 × 4 × 4", "40"]
    assert page["status"].text == "finished" and repr(device) in page["repeat"].text
    assert metrics_in(tmp_path) == [epoch | {"format_version": 1} for epoch in workflow.decision.history]


def test_chromium_shows_the_page_with_names_as_text(tmp_path):
    arrays = {k: np.array(NAMES)[v] if k[0] == "y" else v for k, v in images().items()}
    reported(workflow_of([CONV[0] | {"name": "<script>"}, CONV[1]], arrays), tmp_path, title=NAMES[2])
    options = "--dump-dom", "--window-size=1200,2400", f"--screenshot={tmp_path / 'shot.png'}"
    page = parse(chromium(tmp_path, *options, (tmp_path / "report.html").as_uri()))

    assert page.all("title")[0].text == f"{NAMES[2]} · finished"
    assert page.all("script", "link", "iframe") == []
    addresses = [each.attributes.get(name) for each in page.all() for name in ("src", "href")]
    assert {address[:22] for address in filter(None, addresses)} == {"data:image/png;base64,"}
    assert page["confusion"].rows()[0][1:] == [row[0] for row in page["classes"].rows()[1:]] == NAMES
    assert all(name in page["mistakes"].text for name in NAMES) and "<script>" in page["graph"].text
    shot = np.array(Image.open(tmp_path / "shot.png").convert("RGB"))
    for colour, rows in ((0x2568C8, shot[:520]), (0xDD6B14, shot[:520]), (0xD9F0B8, shot)):  # Curves, units.
        assert (rows == list(colour.to_bytes(3))).all(axis=2).sum() > 200
    assert ((np.ptp(shot, axis=2) == 0) & (shot[..., 0] < 200)).sum() > 24 * 70 * 70 / 2  # Grey images.


def test_an_autoencoder_shows_reconstructions(tmp_path):
    arrays = {key: value for key, value in images().items() if key[0] == "x"}
    layers = [{"type": "all2all_tanh", "output_sample_shape": 5}, {"type": "all2all"}]
    workflow = workflow_of(layers, arrays, loader={"targets": "input"}, gd_config={"learning_rate": 0.01})
    probe = watch_test(workflow)
    page = reported(workflow, tmp_path)
    output, true = np.concatenate(probe.seen).reshape(-1, 6, 6), arrays["x_test"] / 255
    errors = np.square(output - true).mean(axis=(1, 2))
    figures = page["reconstructions"].all("figure")
    samples = [*range(0, 90, 8), *np.argsort(-errors)[:12]]
    assert [figure.text for figure in figures] == [f"{errors[sample]:.3g}" for sample in samples]
    expected = (output[0] - true[0].min()) / np.ptp(true[0])
    assert np.abs(pixels(figures[0].all("img")[1]) - expected.clip(0, 1) * 255).max() < 0.6
    assert page["confusion"] is None and len(page["filters"].all("img")) == 5


def test_a_regression_shows_errors_in_the_targets_own_units(tmp_path):
    arrays = blobs()
    arrays |= {f"y{key[1:]}": 1000 + 50 * x[:, 0] for key, x in arrays.items() if key[0] == "x"}
    loader = {"targets": "values", "target_normalization_type": "standard"}
    page = reported(workflow_of([{"type": "all2all"}], arrays, loader=loader), tmp_path)
    rows = page["predictions"].rows()[1:]
    assert sorted(int(row[0]) for row in rows) == list(range(11))
    for sample, _, true, predicted, error in rows:
        assert float(true) == pytest.approx(arrays["y_test"][int(sample)], abs=0.06)
        assert float(error.replace(",", "")) ** 0.5 == pytest.approx(
            abs(float(predicted) - float(true)), abs=0.11
        )
    assert page["predictions"].text.count("prediction, ") == 11
    assert page["filters"] is None and "Accuracy" not in page["curves"].text


def test_many_classes_become_a_heat_map(tmp_path):
    workflow = workflow_of(arrays=blobs(train=1200, valid=600, test=0, classes=600), epochs=1, batch=600)
    page = reported(workflow, tmp_path)
    assert pixels(page["confusion"].all("img")[0]).shape == (300, 300, 3)
    assert len(page["classes"].rows()) == 601 and "validation set after epoch 1" in page["classes"].text
    assert len(page["mistakes"].rows()) == 25


def test_the_page_is_refreshed_and_survives_an_interruption(tmp_path):
    workflow = workflow_of(arrays=blobs(valid=0, test=0), epochs=5)
    Reporter(workflow, folder=tmp_path, interval=0)
    probe = workflow.link_after_step(Probe(workflow, lambda: page_in(tmp_path), name="reader"))
    interrupt_at(workflow, 4)
    with pytest.raises(KeyboardInterrupt):
        trained(workflow, NUMPY)
    assert [(page["status"].text, bool(page["epochs"])) for page in probe.seen] == [
        ("running", has_epoch) for has_epoch in (False, False, True, True)
    ]
    assert page_in(tmp_path)["status"].text == "interrupted" and len(metrics_in(tmp_path)) == 1
    refreshes = [
        "refresh" in str([m.attributes for m in p.all("meta")]) for p in (probe.seen[0], page_in(tmp_path))
    ]
    assert refreshes == [True, False]


def test_a_run_that_diverges_leaves_its_reason(tmp_path):
    workflow = workflow_of([{"type": "all2all_relu", "output_sample_shape": 8}, {"type": "softmax"}])
    for gd in workflow.gds:
        gd.learning_rate = 1e30
    with np.errstate(all="ignore"), pytest.raises(UserError) as caught:
        reported(workflow, tmp_path)
    assert page_in(tmp_path)["status"].text == "failed" and str(caught.value) in page_in(tmp_path).text


def test_resuming_doubles_no_epoch_and_no_step(tmp_path):
    def logged(epochs):
        workflow = workflow_of(epochs=epochs)
        Reporter(workflow, folder=tmp_path)
        TensorBoardLogger(workflow, folder=tmp_path / "board")
        return workflow

    first = trained(logged(1), NUMPY)
    save_snapshot(first, tmp_path / "one.safetensors")
    first.decision.max_epochs = 2
    first.run()  # An epoch that the snapshot lacks, as before a crash.
    resume(second := logged(3), tmp_path / "one.safetensors", device=NUMPY)
    second.run()
    uninterrupted = trained(workflow_of(epochs=3), NUMPY)
    losses = [epoch["validation_loss"] for epoch in uninterrupted.decision.history]
    assert [epoch["validation_loss"] for epoch in metrics_in(tmp_path)] == losses
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    for tag, steps, values in (
        ("loss/validation", [3, 6, 9], losses),
        ("loss/step", list(range(1, 10)), uninterrupted.evaluator.step_losses),
    ):
        assert [event.step for event in board.Scalars(tag)] == steps
        assert [event.value for event in board.Scalars(tag)] == pytest.approx(values)
    assert board.Scalars("accuracy/test")[-1].value == pytest.approx(
        uninterrupted.decision.scores[TEST].accuracy
    )


def test_a_hand_wired_loop_is_reported_and_not_changed(tmp_path):
    page = reported(workflow := by_hand(), tmp_path)
    assert results_of(workflow) == results_of(trained(by_hand(), NUMPY))
    assert len(metrics_in(tmp_path)) == 3 and "11 samples of the test set" in page["mistakes"].text
    assert pickle.loads(pickle.dumps(workflow))["reporter"].folder == tmp_path


def test_no_step_maps_an_array_for_the_report(tmp_path, monkeypatch):
    maps, original, counts = [], Mirror._map, []
    monkeypatch.setattr(Mirror, "_map", lambda *a, **k: maps.append(1) or original(*a, **k))
    monkeypatch.setattr("veles_lite.znicz.training.evaluator_base._SECONDS_BETWEEN_FETCHES", 1e9)
    for is_reported in (False, True):
        workflow = workflow_of(CONV, images())
        if is_reported:
            Reporter(workflow, folder=tmp_path, interval=1e9)
        probe = workflow.link_after_step(Probe(workflow, lambda: len(maps)))
        trained(workflow, device_for("cpu"))
        counts.append(probe.seen[-1] - probe.seen[0])
    assert counts[0] == counts[1] > 0 and page_in(tmp_path)["mistakes"].all("img")


def test_a_folder_that_cannot_be_written_does_not_stop_training(tmp_path, caplog):
    (tmp_path / "file").touch()
    Reporter(workflow := workflow_of(), folder=tmp_path / "file", interval=0)
    assert len(trained(workflow, NUMPY).decision.history) == 2
    assert caplog.text.count("could not be written") == 2


def test_a_workflow_without_a_loop_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="needs a Loader and a Decision"):
        Reporter(Workflow(), folder=tmp_path)


@pytest.mark.parametrize("values", [[0], [0.5, 0.5], [1e-9, 1e9], [40, 1], [-3, 2, None, np.inf], [0, 1e-30]])
def test_charts_keep_every_finite_point_within_their_frame(values):
    drawn = chart("Loss", "epoch", [Series("a", "train", list(enumerate(values, 1)))])
    marks = drawn["series"][0]["marks"]
    assert len(marks) == sum(value not in (None, np.inf) for value in values)
    assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y, _ in marks)
    assert 2 <= len({label for _, label in drawn["y_ticks"]}) == len(drawn["y_ticks"]) <= 8
