"""Runs the tests on another runtime: ``pytest -p tests.one_runtime --runtime rusticl``."""

import pytest

from veles_lite.error import DeviceError
from veles_lite.opencl import discovery


def pytest_addoption(parser):
    parser.addoption("--runtime", required=True, help="a part of its name in 'veles-lite devices'")


def pytest_configure(config):
    spec = next(
        found.spec for found in discovery.candidates() if config.getoption("runtime") in found.runtime
    )
    choose = discovery.choose
    discovery.choose = lambda asked: choose(asked or spec)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except DeviceError as error:
        if "was given float64" in str(error):
            pytest.skip("The device has no float64.")
        raise
