import ast
from pathlib import Path

import pytest


@pytest.fixture
def settings(tiny):
    def dump(*words):
        outcome = tiny(*words, "--dump-config", "--dry-run", "load")
        assert outcome.code == 0, outcome.err
        return ast.literal_eval(outcome.out.removeprefix("root = "))["tiny"]

    return dump


@pytest.mark.parametrize(
    "path", ['layers[0]["->"]["kx"]', "layers[0]['->'].kx", "layers[-3][->][kx]", 'layers[0]["->"]["kx"] ']
)
def test_an_override_reaches_into_lists_and_dicts(settings, path):
    assert settings(f"root.tiny.{path}=5")["layers"][0]["->"]["kx"] == 5


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("None", None),
        ("(1, [2])", (1, [2])),
        ("'a=b'", "a=b"),
        ("cosine", "cosine"),
        ("../my data/a=1.npz", "../my data/a=1.npz"),
    ],
)
def test_values_are_literals_or_plain_text(settings, text, value):
    assert settings(f"root.tiny.title={text}")["title"] == value


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("root.tiny.epoch=3", "Did you mean 'epochs'"),
        ("root.tiny.layers[7].type=x", "has 3 items"),
        ("root.tiny.epochs=three", "must be a Python literal"),
        ("root.tiny.epochs=", "given no value"),
        ("root.tiny.epochs", "given no value"),
        ("tiny.epochs=3", "names no setting"),
        ("root.tiny.extra=open('made', 'w')", "must be a Python literal"),
    ],
)
def test_a_bad_override_is_refused_and_never_executed(tiny, override, message):
    assert message in tiny(override).refusal()
    assert not Path("made").exists()


def test_overrides_come_after_the_config_file_wherever_they_stand(settings):
    Path("config.py").write_text('root.tiny.update({"epochs": 7, "title": "né"})\r\n', encoding="utf-8-sig")
    found = settings("root.tiny.epochs=9", "-r", 1, "config.py")
    assert (found["epochs"], found["title"]) == (9, "né")


def test_a_config_file_with_a_misspelt_setting_gets_a_warning(tiny):
    Path("config.py").write_text("root.tiny.epocs = 7")
    assert "sets root.tiny.epocs, which the workflow file does not define. Did you mean 'epochs'?" in (
        tiny("config.py", "--dry-run", "load").err
    )


def test_epochs_wins_over_the_config(tiny):
    assert len(tiny("root.tiny.epochs=3", "--epochs", 1).results["epochs"]) == 1
