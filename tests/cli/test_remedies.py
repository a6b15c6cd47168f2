"""Advice is spelled so that the caller can follow it."""

import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from veles_lite.cli import main
from veles_lite.cli.arguments import Parser
from veles_lite.cli.commands import inspect
from veles_lite.cli.remedies import Options, Overrides
from veles_lite.support.remedies import Parameters, Query, code, keyword, remedy

ADVISING = """
from veles_lite.support.remedies import keyword, remedy
from veles_lite.config import root
from veles_lite.error import ConfigError

root.mine.update({{"data": {{"label_column": None}}}})

def run(load, main):
    if root.mine.data.label_column == {value!r}:
        raise ConfigError("Followed.")
    raise ConfigError(remedy("{{}}", keyword({name!r}, {value!r})))
"""


def test_python_reads_keywords_and_code():
    assert (
        remedy("Set {} or {}.", keyword("header", True), keyword("decimal")) == "Set header=True or decimal."
    )
    assert remedy("Train {}.", code("net.with_new_head()")) == "Train net.with_new_head()."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("header", False),
        ("header", True),
        ("skip_corrupt", True),
        ("decimal", ","),
        ("label_column", ["net price", "-it's"]),
        ("date_format", "%d/%m/%Y"),
        ("image_size", (48, 64)),
        ("value_range", [0.0, 4095.0]),
        ("ignore_label", [224, 224, 192]),
        ("splits", {"train": "a", "test": "b"}),
        ("splits", False),
    ],
)
def test_an_advised_option_sets_what_was_meant(name, value):
    parser = Parser()
    inspect.add_arguments(parser)
    with Options(parser).in_use():
        advice = remedy("{}", keyword(name, value))
    assert getattr(parser.parse_args(["data", *shlex.split(advice)]), name) == value


@pytest.mark.parametrize("value", ["price", "it's", 'a "b" {c}', "12", ["a", "b"], False])
def test_an_advised_override_sets_what_was_meant(value, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(ADVISING.format(name="label_column", value=value))
    main([str(tmp_path / "mine.py")])
    advice = capsys.readouterr().err.removeprefix("error: ")
    main([str(tmp_path / "mine.py"), *shlex.split(advice)])
    assert capsys.readouterr().err == "error: Followed.\n"


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("loss_function", "mse", "loss_function='mse' in mine.py"),
        ("ignore_files", ["*.xml"], '"ignore_files": ["*.xml"] in the "data" settings of mine.py'),
        ("split", "random", '"split": "random" in the loader_config of mine.py'),
    ],
)
def test_a_keyword_without_a_setting_is_placed_in_the_users_file(name, value, advice, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(ADVISING.format(name=name, value=value))
    main([str(tmp_path / "mine.py")])
    assert capsys.readouterr().err == f"error: {advice}\n"


def test_what_cannot_be_given_is_not_advised():
    options = Options(Parser())
    for interface in (options, Overrides(options, None), Query({"header": "header"})):
        with interface.in_use():
            assert remedy("Set {}.", keyword("loss_function", "mse")) == ""
            assert remedy("Use {}.", code("torch.zeros(1)"), otherwise="Export it.") == "Export it."


def test_queries_and_parameters_have_their_own_names():
    with Query({"header": "header"}).in_use():
        assert remedy("Add {}.", keyword("header", False)) == "Add ?header=false."
    with Parameters({"loss_function": "loss"}).in_use(), ThreadPoolExecutor(1) as worker:
        assert worker.submit(remedy, "{}", keyword("loss_function", "mse")).result() == "loss='mse'"
    assert remedy("{}", keyword("loss_function", "mse")) == "loss_function='mse'"
