"""``-w`` goes on with the settings that the run had, unless they are given anew."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.snapshots.support import images, without_times, write_workflow
from veles_lite import load_model
from veles_lite.error import ConfigError
from veles_lite.snapshots import container
from veles_lite.snapshots.settings import StoredSettings

#: It prints the settings with which it is built.
SHOWING = """
from veles_lite.config import root
from veles_lite.znicz.standard_workflow import StandardWorkflow

root.job.update({"rate": 0.05, "epochs": 3, "sizes": (1, 2), "steps": [1], "any": None})
root.job.gd.update({"a": 1, "b": 2})

def run(load, main):
    print(root.job.__content__)
    load(
        StandardWorkflow, layers=[{"type": "softmax"}], decision_config={"max_epochs": root.job.epochs},
        loader_config={"data_path": "data.npz"}, gd_config={"learning_rate": root.job.rate},
    )
    main()
"""


@pytest.fixture
def showing(cli):
    write_workflow("showing.py", SHOWING)
    return lambda *words: cli("showing.py", *words)


def shown(outcome):
    assert outcome.code == 0, outcome.err
    return outcome.out.splitlines()[0]


def config(text):
    Path("config.py").write_text(f"import collections, pathlib, numpy as np\n{text}\n")
    return "config.py"


def edit(old, new):
    Path("showing.py").write_text(Path("showing.py").read_text().replace(old, new))


def rewrite_notes(path, change):
    snapshot = container.read(path)
    change(snapshot.notes)
    rewrite(snapshot)


def rewrite(snapshot):
    document = {name: getattr(snapshot, name) for name in ("seed", "units", "data", "net", "notes")}
    container.write(snapshot.path, container.serialise(document))


def dated_rows_split_at_random():
    Path("data").mkdir()
    rows = (
        f"{np.datetime64('2020-01-01') + day},{day * 7 % 11},{'ab'[day * day % 7 % 2]}" for day in range(90)
    )
    Path("data/train.csv").write_text("\n".join(["day,x,label", *rows]))
    write_workflow("showing.py", SHOWING.replace('"data.npz"', '"data", "split": "random"'))


def stopped(cli, monkeypatch, step, *words):
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", str(step))
        patch.setenv("SIGNAL", str(int(signal.SIGINT)))
        assert cli(*words).code == 130


def test_a_bare_resume_ends_with_the_same_weights(cli, monkeypatch):
    np.savez("other.npz", **images() | {"x_train": 255 - images()["x_train"]})
    words = ("listed.py", "root.job.rate=0.01", "--data", "other.npz", "--epochs", 5)
    expected = without_times(cli(*words).results)
    stopped(cli, monkeypatch, 2, *words, "--out", "run")
    stopped(cli, monkeypatch, 7, "listed.py", "-w", "run")
    resumed = cli("listed.py", "-w", "run")
    assert without_times(resumed.results) == expected and "warning" not in resumed.err
    assert "root.job.rate=0.01\n  --data other.npz" in resumed.err
    assert "root.job.rate=0.01" in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    "line",
    [
        "root.job.any = [(3, 4), {0: 1.5, 'a.b': {1, 2}}, float('inf'), 0.1 + 0.2, '1', True]",
        "root.job.any = [np.float32(0.1), np.array([[1, 2]], np.uint8)]",
        "root.job.any = pathlib.Path('some/where')",
        "root.job.update({'any': {'a': {'b': 1}}, 'more': 5})",
        "root.job.gd = {'c': 3}",
        "del root.job.gd.a",
        "root.job.steps.append(2)",
        "from veles_lite.search import Range; root.job.rate = Range(0.02, 0.01, 1.0)",
    ],
)
def test_what_a_config_file_set_comes_back_exactly_and_may_be_repeated(showing, line):
    first = shown(showing(config(line), "--out", "run"))
    assert first != shown(showing("--epochs", 1))
    for words in ([], ["config.py"], []):
        assert shown(showing(*words, "-w", "run")) == first


def test_what_is_given_anew_wins_and_the_rest_stays(showing):
    showing(
        "root.job.rate=0.01", "root.job.steps=[4,5]", "root.job.gd.a=7", "root.job.any=[1]", "--out", "run"
    )
    anew = config("root.job.rate = 0.05"), "root.job.steps[0]=6", "root.job.gd={'b':8}", "root.job.any=text"
    changed = shown(showing(*anew, "-w", "run", "--epochs", 4))
    assert all(part in changed for part in ("'rate': 0.05", "[6, 5]", "{'a': 7, 'b': 8}", "'any': 'text'"))
    assert shown(showing("-w", "run")) == changed


def test_an_edit_of_the_workflow_file_counts_but_not_against_an_override(showing):
    showing("root.job.gd.a=7", "--out", "run", "--epochs", 1)
    edit('"rate": 0.05', '"rate": 0.02')
    edit('"a": 1', '"a": 5')
    resumed = showing("-w", "run")
    assert "'rate': 0.02" in shown(resumed) and "'a': 7" in shown(resumed)
    assert "root.job.rate was 0.05 in the stored run" in resumed.err and len(resumed.results["epochs"]) == 1
    edit('"epochs": 3', '"epochs": 2')
    assert len(showing("-w", "run").results["epochs"]) == 2


def test_a_bundled_workflow_that_a_release_changed_keeps_the_stored_settings(showing, monkeypatch):
    monkeypatch.setattr("veles_lite.runs.configuration.is_bundled", lambda path: True)
    first = shown(showing("--out", "run"))
    edit('"rate": 0.05', '"rate": 0.02')
    assert shown(showing("-w", "run")) == first


def test_the_stored_epochs_yield_to_an_override(showing):
    showing("--epochs", 1, "--out", "run")
    assert len(showing("root.job.epochs=3", "-w", "run").results["epochs"]) == 3


@pytest.mark.parametrize("value", ["[len]", "collections.OrderedDict(a=1)", "np.zeros(20_000)", "b'key'"])
def test_an_object_has_to_be_given_again(showing, value):
    first = shown(showing(config(f"root.job.any = {value}"), "--out", "run"))
    assert "root.job.any" in showing("-w", "run").refusal()
    assert shown(showing("config.py", "-w", "run")) == first


def test_a_snapshot_keeps_no_path_or_array_that_only_the_users_file_sets(showing):
    edit('"any": None', '"any": [__import__("numpy").array([31415926])]')
    edit('"steps": [1]', '"steps": __import__("pathlib").Path("private")')
    first = shown(showing("--out", "run"))
    notes = json.dumps(container.read("run").notes)
    assert "31415926" not in notes and "private" not in notes
    assert shown(showing("-w", "run")) == first


@pytest.mark.parametrize("words", [[], ["--ensemble", 2]])
def test_links_in_a_runs_folder_are_not_written_through(showing, words):
    showing("--out", "run", "--epochs", 1, *words)
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    kept = {path.rename(f"mine-{place}"): path for place, path in enumerate(files)}
    for target, path in kept.items():
        path.symlink_to(target.absolute())
    before = [target.read_bytes() for target in kept]
    assert showing("-w", "run", "--epochs", 2).code == 0
    assert [target.read_bytes() for target in kept] == before


def test_the_data_is_found_from_elsewhere_or_asked_for(showing, cli, monkeypatch):
    shutil.copy("data.npz", "other.npz")
    showing("--data", "other.npz", "--out", "run")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "other.npz" in cli("../showing.py", "-w", "../run").err.partition("Data: ")[2]
    Path("../other.npz").unlink()
    assert "--data PATH" in cli("../showing.py", "-w", "../run").refusal()
    assert cli("../showing.py", "-w", "../run", "--data", "../data.npz").code == 0


def test_a_run_that_stored_its_settings_only_as_text(showing):
    shutil.copy("data.npz", "other.npz")
    words = "root.job.rate=0.01", "root.job.sizes=(3,4)", "root.job.any={0:1,1:5}", "--data", "other.npz"
    first = shown(showing(*words, "--out", "run"))
    rewrite_notes("run", lambda notes: notes.pop("configuration"))
    resumed = showing("-w", "run")
    assert shown(resumed) == first and "Data: other.npz" in resumed.err
    showing(config("root.job.any = [lambda: 1]"), "--out", "objects")
    rewrite_notes("objects", lambda notes: notes.pop("configuration"))
    assert "root.job.any" in showing("-w", "objects").refusal()


@pytest.mark.parametrize(
    "entry",
    [
        [["job", "__class__"], '{"value": 1, "arrays": {}}', True],
        [["update"], '{"value": 1, "arrays": {}}', True],
        [["job", "any"], "open('made', 'w')", True],
        [["job", "any"], '{"value": 1, "arrays": {"a": ["O", [1]]}}', True],
        7,
    ],
)
def test_damaged_settings_are_refused_and_never_run(showing, entry):
    showing("--out", "run", "--epochs", 1)
    record = StoredSettings().to_notes()["configuration"] | {"values": [entry]}
    rewrite_notes("run", lambda notes: notes.update(configuration=record))
    assert "is damaged" in showing("-w", "run").refusal() and not Path("made").exists()


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(("option", "key"), [("--folds", "folds"), ("--ensemble", "members")])
def test_an_unfinished_series_is_no_model_and_goes_on_as_stored(cli, monkeypatch, option, key, is_old):
    words = ("listed.py", "root.job.rate=0.01", option, 3, *([] if is_old else ["--epochs", 2]))
    assert cli(*words, "--out", "straight").code == 0
    stopped(cli, monkeypatch, 2, *words, "--out", "run")
    if is_old:
        record = json.loads(Path("run/run.json").read_text())
        del record["configuration"], record["finished"]
        Path("run/run.json").write_text(json.dumps(record))
    np.save("x.npy", images()["x_test"])
    for command in (
        ["predict", "run", "x.npy"],
        ["export", "run", "net.onnx"],
        ["serve", "run", "--port", 0],
    ):
        assert f"unfinished {option} 3" in cli(*command).refusal()
    with pytest.raises(ConfigError, match=r"veles-lite listed\.py -w run"):
        load_model(["straight", "run"], device="numpy")
    assert cli("listed.py", "-w", "run").code == 0
    straight, resumed = (
        json.loads(Path(run, "results.json").read_text())[key] for run in ("straight", "run")
    )
    assert [run["weights_sha256"] for run in resumed] == [run["weights_sha256"] for run in straight]
    assert cli("predict", "run", "x.npy").code == 0


@pytest.mark.parametrize(("option", "key"), [("--folds", "folds"), ("--ensemble", "members")])
def test_the_rest_of_an_older_series_reads_and_splits_as_its_first_run(cli, option, key):
    dated_rows_split_at_random()
    assert cli("showing.py", option, 2, "--out", "run").code == 0
    straight = json.loads(Path("run/results.json").read_text())[key]

    # An older release split at random, passed over other files, and recorded neither.
    edit(', "split": "random"', "")
    Path("data/extra.csv").write_text("a,b\n1,2\n")
    first, second = sorted(Path("run").glob("*-[12]"))
    snapshot = container.read(first)
    snapshot.data.update(sets=None, split_settings=None)
    rewrite(snapshot)
    record = json.loads(Path("run/run.json").read_text())
    del record["configuration"], record["finished"]
    Path("run/run.json").write_text(json.dumps(record))
    for _ in range(2):  # The first time brings the record up to date.
        shutil.rmtree(second)
        assert cli("showing.py", "-w", "run").code == 0
        resumed = json.loads(Path("run/results.json").read_text())[key]
        assert [run["weights_sha256"] for run in resumed] == [run["weights_sha256"] for run in straight]
        assert cli("predict", "run", "data/train.csv").code == 0


def test_a_run_does_not_go_on_with_another_split(cli):
    dated_rows_split_at_random()
    edit('"random"', '"time"')
    assert cli("showing.py", "--epochs", 1, "--out", "run").code == 0
    edit('"time"', "None")  # Another setting, which gives the same split.
    assert cli("showing.py", "-w", "run", "--epochs", 2).code == 0
    edit('"split": None', '"split": "random"')
    assert "would now be held out" in cli("showing.py", "-w", "run", "--epochs", 3).refusal()


def test_a_series_that_was_taken_up_again_or_lost_a_member_is_refused(cli, monkeypatch):
    cli("listed.py", "--ensemble", 2, "--epochs", 1, "--out", "run")
    shutil.copytree("run", "copy")
    shutil.rmtree("copy/member-2")
    with pytest.raises(ConfigError, match="1 of its 2 members"):
        load_model("copy", device="numpy")
    stopped(cli, monkeypatch, 2, "listed.py", "-w", "run", "--epochs", 3)
    with pytest.raises(ConfigError, match="unfinished"):
        load_model("run", device="numpy")
