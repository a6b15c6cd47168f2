"""The configuration tree: merging, overriding, protecting and printing settings."""

import copy
import io
import pickle

import pytest

from veles_lite.config import Config, get, lookup
from veles_lite.error import ConfigError


@pytest.fixture
def config():
    return Config("c").update({"net": {"rate": 0.1, "size": (2, 3), "layers": [{"->": {"kx": 3}}]}})


def test_update_merges_and_reading_leaves_no_trace(config):
    config.update({"net": {"rate": 0.2, "names": {0: "a"}, "whole": {"dict": True, "a": 1}}})
    assert (config.net.rate, config.net.size) == (0.2, (2, 3))
    assert (config.net.names, config.net.whole) == ({0: "a"}, {"a": 1})
    assert get(config.never.set, 7) == 7 and get(config.net.rate, 7) == 0.2
    assert list(config.__content__) == ["net"]


def test_override_reaches_through_nodes_lists_and_dicts(config):
    config.override(["net", "layers", -1, "->", "kx"], 5)
    config.override(["net"], {"rate": 1.0})
    assert config.net.__content__ == {"rate": 1.0, "size": (2, 3), "layers": [{"->": {"kx": 5}}]}
    assert lookup(config, ["net", "size", 1]) == 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["net", "rat"], r"no setting c\.net\.rat\. Did you mean 'rate'"),
        (["nett", "rate"], "Did you mean 'net'"),
        (["net", "layers", 1], "has 1 items"),
        (["net", "layers", 0, "->", "kxx"], "Did you mean 'kx'"),
        (["net", "rate", "x"], "plain value 0.1"),
        (["net", "size", 0], "whole tuple"),
        (["net"], "group of settings: rate, size, layers"),
    ],
)
def test_override_refuses_what_is_not_there(config, keys, message):
    before = copy.deepcopy(config.__content__)
    with pytest.raises(ConfigError, match=message):
        config.override(keys, 1)
    assert config.__content__ == before


@pytest.mark.parametrize("clone", [lambda c: c, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))])
def test_protection_holds_in_copies_too(config, clone):
    config.net.protect("rate")
    twin = clone(config)
    with pytest.raises(ConfigError, match=r"c\.net\.rate is protected"):
        twin.update({"net": {"rate": 1}})
    assert twin.__content__ == config.__content__


def test_print(config):
    config.net.print_(text := io.StringIO())
    assert text.getvalue() == "c.net = {'rate': 0.1, 'size': (2, 3), 'layers': [{'->': {'kx': 3}}]}\n"
