"""A card that passes the probe and then fails a build. The machine's own device stands in for it."""

import contextvars
import dataclasses
import pickle
import re
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest

import veles_lite
from tests.cli.conftest import cli  # noqa: F401
from tests.engine.adder import Adder
from tests.snapshots.support import LAYERS, images, new_run, trained
from tests.support import assert_close, device_for
from veles_lite import backends, functional, prng
from veles_lite.accelerated_units import AcceleratedWorkflow
from veles_lite.backends import OpenCLDevice, select_device
from veles_lite.engine import fallback
from veles_lite.error import KernelBuildError
from veles_lite.estimators import Classifier
from veles_lite.functional import _named_device
from veles_lite.loader import ArrayLoader
from veles_lite.memory import Array
from veles_lite.net import Net
from veles_lite.opencl import discovery
from veles_lite.opencl.compiling import Compiler

CARD = "9:0"
SAMPLES = images()["x_test"]


class Machine:
    """The devices in `faulty` build their first `good_builds` programs, and reject all later ones."""

    faulty = (CARD,)
    good_builds = 0
    #: How many programs the faulty devices have been given.
    builds = 0


@pytest.fixture
def machine(monkeypatch, tmp_path):
    real, _ = discovery.choose(None)
    machine, build, fault = Machine(), OpenCLDevice.build, discovery.Candidate.fault
    machine.cpu = real.spec

    def faulty_build(device, source):
        if device.spec in machine.faulty:
            machine.builds += 1
            if machine.builds > machine.good_builds:
                source += "\nno_such_type x;"
        return build(device, source)

    monkeypatch.setattr(
        discovery, "candidates", lambda: [dataclasses.replace(real, spec=CARD, kind="GPU"), real]
    )
    monkeypatch.setattr(discovery.Candidate, "fault", lambda self: fault(real))
    monkeypatch.setattr(discovery, "excluded", {})
    monkeypatch.setattr(OpenCLDevice, "build", faulty_build)
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path / "cache"))
    _named_device.cache_clear()
    yield machine
    _named_device.cache_clear()


def weights_of(workflow):
    return workflow.net.state_dict()


def assert_refused(done):
    assert done.code == 2 and re.search(
        r"(?s)error: The kernels of .* do not compile.*no_such_type", done.err
    )


@pytest.mark.parametrize(("keep", "successor"), [("all", "cpu"), ("needed", "cpu"), ("needed", "numpy")])
def test_whichever_build_fails_the_weights_are_those_of_the_next_device(machine, keep, successor):
    machine.good_builds = 10**6
    new_run(keep=keep).initialize()
    count = machine.builds
    prng.seed(0)
    expected = weights_of(
        trained(new_run(keep=keep), select_device("ocl", machine.cpu) if successor == "cpu" else None)
    )
    assert count > 15
    for machine.good_builds in (0, count // 3, 2 * count // 3, count - 1):
        machine.faulty, machine.builds = (CARD,) if successor == "cpu" else (CARD, machine.cpu), 0
        discovery.excluded.clear()
        prng.seed(0)
        workflow = trained(new_run(keep=keep), select_device())
        assert getattr(workflow.device, "spec", None) == (machine.cpu if successor == "cpu" else None)
        assert {unit.device for unit in (workflow.loader, *workflow.forwards, *workflow.gds)} == {
            workflow.device
        }
        np.testing.assert_equal(weights_of(workflow), expected)


def test_an_updater_builds_its_sums_before_the_first_step(machine):
    machine.good_builds = 10**6
    (workflow := new_run(epochs=1, updater_config={"clip_norm": 1, "accumulate_steps": 2})).initialize()
    count = machine.builds
    workflow.run()
    assert machine.builds == count and workflow.device.spec == CARD


def test_the_command_falls_back_and_saves_the_log(machine, cli):  # noqa: F811
    done = cli("tiny.py")
    assert done.results["backend"] == "ocl" and done.results["test_accuracy"] > 0.9
    (warning,) = re.findall(r".* is passed over: its compiler refuses our kernels.*", done.err)
    assert "no_such_type" in warning and f"CPU {machine.cpu}" in warning
    log = Path(re.search(r"log is in (\S+\.txt)", warning)[1]).read_text()
    assert f"GPU {CARD}" in log and "unknown type name 'no_such_type'" in log and "__kernel" in log
    assert re.search(rf"Device: .* CPU {machine.cpu}.*because .*\({CARD}\) does not work", done.err)


def test_a_device_that_was_asked_for_is_not_replaced(machine, cli):  # noqa: F811
    assert_refused(cli("tiny.py", "-d", CARD))
    with pytest.raises(KernelBuildError, match="no_such_type") as raised:
        new_run().initialize(device=OpenCLDevice())
    assert not discovery.excluded and str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_failed_work_leaves_no_errors_to_later_work(machine):
    device, failed = OpenCLDevice(profile="cpu"), new_run()
    with pytest.raises(KernelBuildError):
        failed.initialize(device=device)
    machine.faulty = ()
    assert trained(new_run(epochs=1), device).decision.history


def test_ocl_takes_the_next_opencl_device_and_never_numpy(machine, cli):  # noqa: F811
    assert cli("tiny.py", "-a", "ocl").results["backend"] == "ocl"
    machine.faulty = CARD, machine.cpu
    assert_refused(cli("tiny.py", "-a", "ocl"))


def test_one_warning_serves_the_whole_process(machine, caplog):
    stale = select_device()
    for device in (None, None, stale):
        (workflow := new_run()).initialize(device=device)
        assert workflow.device.spec == machine.cpu
    assert caplog.text.count("is passed over") == 1 and machine.builds < 60


def predict(device):
    prng.seed(0)
    return veles_lite.load_model(trained(new_run(epochs=1)), device=device).predict(SAMPLES)


def run_net(device):
    return Net.from_layers(LAYERS[:-1], (6, 6, 2)).run(SAMPLES.astype("f4") / 255, device=device)


def compute_gradients(device):
    net, errors = (
        Net.from_layers([LAYERS[0], LAYERS[-1] | {"output_sample_shape": 3}], (6, 6, 2)),
        np.eye(10, 3),
    )
    return net.gradients(SAMPLES.astype("f4") / 255, err_output=errors, device=device)["conv/weights"]


def pool(device):
    return functional.max_pool2d(SAMPLES.astype("f4"), 2, device=device)


def fit_estimator(device):
    rows = SAMPLES.reshape(10, -1).astype("f4")
    model = Classifier(epochs=1, random_state=0, device=device).fit(rows, np.arange(10) % 2)
    return model.predict_proba(rows)


def load_batch(device):
    loader = ArrayLoader(None, arrays=images(), minibatch_size=8, pipeline=["random_horizontal_flip"])
    loader.initialize(device=backends.device_from(device))
    return np.array(next(iter(loader))[0])


@pytest.mark.parametrize("background", [True, False], ids=["built in the background", "built at once"])
@pytest.mark.parametrize("call", [predict, run_net, compute_gradients, pool, fit_estimator, load_batch])
def test_every_entry_point_falls_back(machine, call, background, caplog, monkeypatch):
    if not background:  # As all drivers but PoCL 3.
        monkeypatch.setattr(Compiler, "builds_in_background", lambda self, source: False)
    found = call(None)
    assert "is passed over" in caplog.text
    prng.seed(0)
    assert_close(found, call(device_for("numpy")), 1e-3)


def test_a_compiler_that_fails_as_the_kernel_is_made(machine, monkeypatch):
    """Apple's compiler can fail that late, since its last stage runs only when a kernel is created."""
    card, make = select_device(), cl.Kernel
    machine.faulty = ()
    monkeypatch.setattr(Compiler, "builds_in_background", lambda self, source: False)
    monkeypatch.setattr(
        cl,
        "Kernel",
        lambda program, name: make(program, "absent" if program.context == card.context else name),
    )
    assert trained(new_run(epochs=1), card).device.spec == machine.cpu


def test_a_users_own_kernel_is_the_users_mistake(machine):
    workflow = AcceleratedWorkflow()
    unit = Adder(workflow).link_from(workflow.start_point)
    unit.input = Array(np.ones(4, np.float32))
    with pytest.raises(KernelBuildError, match="no_such_type"):
        workflow.initialize()
    assert not discovery.excluded


def test_a_process_of_a_team_does_not_go_on_alone(machine):
    def in_a_team():
        fallback.forbid_fallback()
        new_run().initialize()

    with pytest.raises(KernelBuildError, match="no_such_type"):
        contextvars.copy_context().run(in_a_team)


def test_a_log_that_cannot_be_written_stops_nothing(machine, caplog, tmp_path):
    (tmp_path / "cache").mkdir(exist_ok=True)
    (tmp_path / "cache" / "build-logs").touch()
    assert trained(new_run(epochs=1), select_device()).device.spec == machine.cpu
    assert "log cannot be written" in caplog.text and "no_such_type" in caplog.text
