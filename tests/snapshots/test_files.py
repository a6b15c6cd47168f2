"""A snapshot is data from anyone: a bad one is refused with its cause, and none runs code."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tests.snapshots.support import forge, images, new_run, opened, trained
from tests.support import device_for
from veles_lite import load_model
from veles_lite.error import UserError
from veles_lite.snapshots import SnapshotError, resume, save_snapshot
from veles_lite.snapshots.container import read


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    file = tmp_path_factory.mktemp("intact") / "net.safetensors"
    save_snapshot(trained(new_run(epochs=1)), file)
    return file.read_bytes()


def refusal(path, content=None):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SnapshotError) as caught:
        read(path)
    assert str(path) in str(caught.value)
    return str(caught.value)


def test_any_safetensors_reader_finds_the_weights(path):
    save_snapshot(workflow := trained(new_run(epochs=1)), path)
    metadata, tensors = opened(path)
    assert np.array_equal(tensors["conv/weights"], workflow["conv"].weights)
    assert json.loads(metadata["document"])["net"]["states"]["conv"]["weights"] == {"$tensor": "conv/weights"}
    forge(path)
    assert read(path).seed == 0


def test_best_weights_that_equal_the_present_ones_are_stored_once(path):
    save_snapshot(workflow := trained(new_run(epochs=1)), path)
    assert not [name for name in opened(path)[1] if name.endswith("/conv/weights")]
    best = np.array(workflow["conv"].weights)
    workflow["conv"].weights.assign(best + 1)
    save_snapshot(workflow, path)
    (kept,) = (x for name, x in opened(path)[1].items() if name.endswith("/conv/weights"))
    assert np.array_equal(kept, best)


def test_truncation(path, intact):
    for length in (0, 5, 8, 9, 100, *range(1000, len(intact), 499), len(intact) - 1):
        assert "truncated" in refusal(path, intact[:length])
    assert "damaged" in refusal(path, intact + b"\0")


def test_a_flipped_bit_anywhere(path, intact, rng):
    labels = (b"__metadata__", b'"format"', b'"format_version"', b'"sha256"')
    in_labels = [intact.index(label) + step for label in labels for step in range(30)]
    for at in (*range(12), *in_labels, *rng.integers(0, len(intact), 300), len(intact) - 1):
        flipped = bytearray(intact)
        flipped[at] ^= 1 << rng.integers(8)
        message = refusal(path, flipped)
        assert "damaged" in message or "truncated" in message


def test_foreign_files(path, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    assert "pickle" in refusal(path, pickle.dumps(Trap())) and not (tmp_path / "sprung").exists()
    assert "no snapshot" in refusal(path, b"name,age\nAda,36\n")
    assert "no snapshot of veles_lite" in refusal(path, safetensors.numpy.save({"fc.weight": np.ones(3)}))
    assert "header" in refusal(path, (200_000).to_bytes(8, "little") + b'{"a":' * 40_000)


def test_a_newer_version(path, intact):
    path.write_bytes(intact)
    forge(path, format_version="4")
    assert "version 4" in refusal(path) and "newer veles_lite." in refusal(path)


def test_a_missing_file(path, tmp_path):
    assert "There is no snapshot" in refusal(path)
    assert "last.safetensors" in refusal(tmp_path)


def test_fields_that_a_later_release_adds_are_ignored(path, intact):
    path.write_bytes(intact)
    forge(path, lambda document, tensors: (document.update(news=1), document["net"].update(news=2)))
    assert load_model(path, device="numpy").predict(images()["x_test"]).shape == (10, 3)


@pytest.mark.parametrize(
    "change",
    [
        {"type": "os.system"},
        {"settings": {"n_kernels": 4, "kx": "3\n#error injected", "ky": 3}},
        {"settings": {"n_kernels": 4, "kx": "three", "ky": 3}},
        {"settings": {"n_kernels": 4, "kx": 3, "ky": 3, "padding": 1, "activation": "relu", "alpha": "x"}},
        {"settings": {"n_kernels": 2**40, "kx": 3, "ky": 3}},
        {"settings": {"result_file": "elsewhere"}},
        {"inputs": ["head"]},
    ],
    ids=str,
)
def test_a_forged_layer_reaches_no_compiler(path, intact, change, monkeypatch):
    path.write_bytes(intact)
    forge(path, lambda document, tensors: document["net"]["layers"][0].update(change))
    device = device_for("cpu")
    monkeypatch.setattr(device, "build", lambda source: pytest.fail("A kernel was built."))
    with pytest.raises(UserError):
        load_model(path, device=device)


def test_a_lost_tensor_is_never_replaced_by_a_fresh_one(path, intact):
    path.write_bytes(intact)

    def lose(document, tensors):
        del document["net"]["states"]["head"]["weights"], document["units"]["head"]["state"]["weights"]

    forge(path, lose)
    for use in (
        lambda: load_model(path, device="numpy"),
        lambda: resume(new_run(), path, device=device_for("numpy")),
    ):
        with pytest.raises(SnapshotError, match="'weights' of 'head'"):
            use()


def paths_in(value, trail=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*trail, key)
        yield from paths_in(item, (*trail, key))


def test_any_field_of_the_wrong_type_is_refused_or_harmless(path, intact, rng):
    """Harmless means the same predictions, or the same further epoch of training."""

    def predictions():
        return load_model(path, device="numpy", batch_size=2).predict(images()["x_test"][:2]).tolist()

    def further_epoch():
        resume(workflow := new_run(epochs=2), path, device=device_for("numpy"))
        workflow.run()
        return workflow.gather_results()["weights_sha256"]

    path.write_bytes(intact)
    paths = list(paths_in(json.loads(opened(path)[0]["document"])))
    # A normalisation's mean and std may be arrays, numbers or nothing, so there no type is wrong.
    paths = [at for at in paths if not ("pipeline" in at and at[-1] in ("mean", "std"))]
    expected, refused, harmed = {use: use() for use in (predictions, further_epoch)}, 0, []
    for *trail, last in paths:
        path.write_bytes(intact)

        def spoil(holder, tensors, trail=trail, last=last):
            for key in trail:
                holder = holder[key]
            others = [
                value for value in (None, "x y", [[]], {"a": 1}, -1) if kind(value) != kind(holder[last])
            ]
            holder[last] = others[rng.integers(len(others))]

        forge(path, spoil)
        use = predictions if trail[:1] == ["net"] else further_epoch
        try:
            if use() != expected[use]:
                harmed.append((*trail, last))
        except UserError:
            refused += 1
    assert harmed == [] and refused > len(paths) / 2


def kind(value):
    return float if isinstance(value, int) else type(value)


def test_a_snapshot_that_its_run_replaces_meanwhile_is_read_again(path, intact, monkeypatch):
    save_snapshot(trained(new_run(epochs=2)), later := path.with_name("later"))
    path.write_bytes(intact)
    expected, safe_open = read(later).checksum, safetensors.safe_open

    def replace_and_open(*arguments):
        if later.exists():
            later.replace(path)
        return safe_open(*arguments)

    monkeypatch.setattr(safetensors, "safe_open", replace_and_open)
    assert read(path).checksum == expected
