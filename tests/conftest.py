"""Fixtures for all tests: a private cache, a fresh configuration and seed, and a device for each backend."""

import copy
import os
import pkgutil
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings

from tests.support import BACKENDS, device_for
from veles_lite import prng
from veles_lite.config import root

settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("SWEEP_EXAMPLES", "25")),
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:  # The other workers keep all cores busy.
    os.environ.setdefault("VELES_LITE_COMPILE_PROCESSES", "0")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the user's downloads and tuning results out of the tests, and the tests' out of theirs."""
    os.environ["VELES_LITE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def fresh_globals():
    saved = copy.deepcopy(vars(root))
    prng.seed(0)
    yield
    vars(root).clear()
    vars(root).update(saved)


@pytest.fixture(params=BACKENDS)
def device(request):
    """NumPy, and OpenCL under each kernel profile. A missing OpenCL device is a failure."""
    return device_for(request.param)


@pytest.fixture(params=BACKENDS[1:])
def ocl_device(request):
    return device_for(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def own_formats(monkeypatch):
    """Forgets the formats, options, tasks and metrics that a test defines."""
    for registry in ("loader.formats.base._formats", "loader.formats.options._groups", "tasks.base._tasks"):
        monkeypatch.setattr(name := f"veles_lite.{registry}", dict(pkgutil.resolve_name(name)))
    with mock.patch.dict("veles_lite.tasks.metrics.METRICS"):
        yield
