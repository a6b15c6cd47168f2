"""``POST /predict``."""

import base64
import gzip
import io
import json
import subprocess
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from benchmarks.server import form, serving
from tests.support import assert_close, needs_program
from tests.tasks.folders import scene
from veles_lite import load_model, save_model
from veles_lite.net import Net
from veles_lite.serving.predict_route import _json_records

ROWS = [{"<b>town</b>": "Köln", "size": 1.5}, {"size": 7, "<b>town</b>": "<script>"}]
CSV = "<b>town</b>,size\nKöln,1.5\n<script>,7\n"


def saved(array, kind="PNG"):
    file = io.BytesIO()
    np.save(file, array) if kind == "NPY" else Image.fromarray(array).save(file, kind)
    return file.getvalue()


def outputs(reply):
    assert reply.status == 200, reply.body
    return [record["output"] for record in reply.json["predictions"]]


@pytest.mark.parametrize("words", [("-F", "file=@cät.jpg"), ("--data-binary", "@cät.jpg")])
def test_curl_sends_an_image_of_any_size(served, tmp_path, words):
    server, model = served("images")
    Image.new("RGB", (300, 200), (200, 40, 40)).save(path := tmp_path / "cät.jpg")
    command = [needs_program("curl"), "-sS", "--noproxy", "*", *words, f"127.0.0.1:{server.port}/predict"]
    (record,) = json.loads(subprocess.check_output(command, cwd=tmp_path))["predictions"]
    assert record["class"].startswith("<script>") and record["input"] in ("cät.jpg", "the body")
    assert_close([record["probabilities"][name] for name in model.class_names], model.predict(path)[0], 1e-5)


def test_files_keep_their_order(served, pixels):
    server, model = served("tags")
    files = {"a.png": saved(pixels[0]), "b.npy": saved(pixels[1:4], "NPY"), "blob": saved(pixels[4])}
    records = server.ask("/predict", *form(files)).json["predictions"]
    assert [record["input"] for record in records] == ["a.png", "b.npy[0]", "b.npy[1]", "b.npy[2]", "blob"]
    assert_close([list(record["probabilities"].values()) for record in records], model.predict(pixels), 1e-5)
    assert [[tag in each["tags"] for tag in model.class_names] for each in records] == model.predict_classes(
        pixels
    ).tolist()


@pytest.mark.parametrize(
    "request_",
    [
        [ROWS],
        [{"rows": ROWS}],
        [CSV.encode()],
        form({"t.csv": CSV.encode("utf-8-sig")}),
        form({"t.csv.gz": gzip.compress(CSV.encode())}),
        form({"t.txt": CSV.replace(",", ";").replace(".", ",").encode("utf-16")}),
    ],
    ids=["rows", "under a key", "a bare table", "a form", "packed", "from a spreadsheet"],
)
def test_rows_go_by_their_columns_names(served, request_):
    server, model = served("table")
    assert_close(outputs(server.ask("/predict", *request_)), model.predict(pd.DataFrame(ROWS)), 1e-5)


def test_keys_are_names_even_if_training_had_no_header(served):
    server, model = served("headless")
    answers = outputs(server.ask("/predict", {"column 2": "Köln", "column 1": 3}))
    assert_close(answers, model.predict(np.array([[3, "Köln"]], object)), 1e-5)


def test_a_net_without_a_table_takes_numbered_columns(tmp_path):
    net = Net.from_layers([{"type": "all2all", "output_sample_shape": 3}], (2,))
    save_model(net, path := tmp_path / "net.safetensors")
    with serving(path, "-a", "numpy") as server:
        first, second = (column["name"] for column in server.ask("/predict").json["columns"])
        answers = outputs(server.ask("/predict", {second: 5, first: 1}))
    assert_close(answers, load_model(path, device="numpy").predict([[1, 5]]), 1e-5)


def test_guesses_are_said_to_the_client(served):
    reply = served("table")[0].ask("/predict", [{"size": 1, "<b>town</b>": "Bonn"}, {"<b>town</b>": "Köln"}])
    missing, unseen = reply.json["warnings"]
    assert "row 1, column 'size': the value is missing" in missing and "no category 'Bonn'" in unseen


def test_the_query_says_how_to_read_a_table(served):
    server, table = served("table")[0], CSV.replace("Köln", "Кёльн").encode("cp1251")
    assert "'Кёльн'" in server.ask("/predict?encoding=cp1251&header=true", table).json["warnings"][0]
    for name in ("", "%00", "undefined", "rot13"):
        assert "no encoding" in server.ask(f"/predict?encoding={name}", table).json["error"]
    assert "header, decimal" in server.ask("/predict?path=a.csv", table).json["error"]


def test_a_mask_has_its_images_size(served, rng):
    (server, model), (image, truth) = served("masks"), scene(rng, 3, (48, 70))
    (expected,), request = model.predict_classes(Image.fromarray(image)), form({"a.png": saved(image)})
    assert (expected == truth).mean() > 0.9
    (record,) = server.ask("/predict", *request).json["predictions"]
    assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(record["mask"]))), expected)
    like_training = server.ask("/predict", request[0], request[1] | {"Accept": "image/png"}).body
    assert np.array_equal(Image.open(io.BytesIO(like_training)), np.uint8([0, 128, 255])[expected])
    assert served("table")[0].ask("/predict", ROWS, {"Accept": "image/png"}).status == 406


@pytest.mark.parametrize("which", [0, slice(1), slice(5)])
def test_a_request_in_the_form_of_the_original_veles(served, pixels, which):
    server, model = served("images")
    reply = server.ask("/predict", {"input": pixels[which].tolist(), "codec": "list"})
    assert_close(reply.json["result"], model.predict(pixels)[which], 1e-5)


def test_a_request_cannot_name_a_file(served, trained):
    server, model = served("images")
    path = str(trained("images").with_name("images") / "data0.png")
    assert model.predict(pd.DataFrame({"file": [path]})).shape == (1, 2)
    field = (
        b'--cut-here\r\nContent-Disposition: form-data; name="file"\r\n\r\n%b\r\n--cut-here--\r\n'
        % path.encode()
    )
    for request in (
        [{"file": path}],
        [{"input": [path], "codec": "list"}],
        [{"input": path, "codec": "list"}],
        [path],
        form({"t.csv": f"file\n{path}\n".encode()}),
        form({"t.npy": saved(np.array([[path]]), "NPY")}),
        form({path: b""}),
        [field, form({})[1]],
    ):
        assert server.ask("/predict", *request).status == 400


IMAGE = saved(np.zeros((8, 8, 3), np.uint8))


@pytest.mark.parametrize(
    ("kind", "request_", "status", "words"),
    [
        ("table", [b""], 400, "empty"),
        ("table", [[]], 400, "no samples"),
        ("table", [[[1, 2]]], 400, "rows by column name"),
        ("table", [{"sise": 1, "<b>town</b>": "Köln"}], 400, "no column 'size'"),
        ("table", [{"size": "big", "<b>town</b>": "Köln"}], 400, "'big' is not a number"),
        ("table", [{"size": float("nan"), "<b>town</b>": "Köln"}], 400, "NaN"),
        ("table", [{"input": "AAAA", "codec": "base64"}], 400, "codec must be 'list'"),
        ("table", [{"input": [], "codec": "list"}], 400, "no samples"),
        ("table", form({"a.png": IMAGE}), 400, "not from images"),
        ("table", [ROWS * 51], 413, "102 samples"),
        ("table", form({"t.csv": (CSV + "Köln,1\n" * 99).encode()}), 413, "101 samples"),
        ("table", form({"t.csv.gz": gzip.compress(bytes(2**21))}), 413, "unpacked"),
        ("images", form({"a.png": IMAGE[:45]}), 400, "a.png cannot be read"),
        ("images", form({"a.pdf": b"%PDF"}), 400, "a.pdf is damaged, or no JPEG"),
        ("images", form({"a.npy": saved(np.array([None]), "NPY")}), 400, "Python objects"),
        ("images", form({"a.npy": saved(np.zeros((8, 8, 3)), "NPY")[:200]}), 400, "cut short"),
        ("images", [form({"a.png": IMAGE, "b.png": IMAGE})[0][:-30], form({})[1]], 400, "cut short"),
        ("table", [saved(np.ones(3), "NPY").replace(b" 'shape'", b"b'shape'")], 400, "as an .npy file"),
        ("images", [b"text", {"Content-Type": "multipart/form-data"}], 400, "form cannot be read"),
        ("images", form({f"{n}.png": IMAGE for n in range(101)}), 413, "101 samples"),
        ("images", form(dict.fromkeys("ab", saved(np.zeros((8200, 8200), bool)))), 413, "pixels"),
    ],
)
def test_a_bad_request_is_told_why(served, kind, request_, status, words):
    reply = served(kind)[0].ask("/predict", *request_)
    assert reply.status == status and words in reply.json["error"], reply.body


def test_many_rows_keep_their_order_whether_their_numbers_are_text_or_not(served):
    server, model = served("table")
    rows = [{"<b>town</b>": "Köln", "size": n / 8 if n % 2 else n // 8} for n in range(100)]
    reply = server.ask("/predict", rows)
    assert_close(outputs(reply), model.predict(pd.DataFrame(rows)), 1e-5)
    assert reply.body == server.ask("/predict", [row | {"size": str(row["size"])} for row in rows]).body
    for size in (10**400, True):
        reply = server.ask("/predict", [rows[0], rows[0] | {"size": size}])
        assert reply.status == 400 and "row 1, column 'size'" in reply.json["error"]


def test_small_answers_become_json_in_pieces():
    task = SimpleNamespace(served=lambda answer, frame: {"output": answer})
    samples = SimpleNamespace(names=list("abcdefg"), frames=[None] * 7, task=task)
    pieces = [*_json_records(samples, np.arange(5), 0, 2), *_json_records(samples, np.arange(5, 7), 5, 2)]
    records = json.loads(b"[" + b"".join(pieces) + b"]")
    assert records == [{"input": name, "output": n} for n, name in enumerate("abcdefg")]
