"""``veles-lite devices --check`` passes a correct device, and finds faults that are put into kernels."""

import re

import pytest

from veles_lite.backends import OpenCLDevice
from veles_lite.checkup import families
from veles_lite.cli import main


@pytest.fixture
def run_check(capsys, monkeypatch):
    """Return a function that checks the named families. Its `fault` is an (old, new) edit of the kernels."""

    def run(*names, fault=("", "")):
        nets, trainings, build = families.NETS, families.trainings(), OpenCLDevice.build
        monkeypatch.setattr(families, "NETS", {name: nets[name] for name in names if name in nets})
        monkeypatch.setattr(families, "trainings", lambda: {k: trainings[k] for k in names if k in trainings})
        monkeypatch.setattr(
            OpenCLDevice, "build", lambda device, source: build(device, source.replace(*fault))
        )
        return main(["devices", "--check"]), capsys.readouterr().out

    return run


def test_no_log_message_interrupts_the_table(run_check, caplog):
    assert run_check("features of a frozen body")[0] == 0 and not caplog.text


def test_a_sound_device_passes_with_its_figures(run_check):
    code, report = run_check("dense", "pooling")
    assert code == 0 and "WRONG" not in report
    assert re.search(r"^dense +\d\.\de-0\d +[\d.]+ +[\d.]+ +[\d.]+$", report, re.MULTILINE)
    assert OpenCLDevice().handle.driver_version in report and re.search(r"A launch takes \d+ micro", report)


@pytest.mark.parametrize(
    ("family", "fault", "verdict"),
    [
        ("pooling", ("sum / divisors", "sum * 1.001f / divisors"), "WRONG"),
        ("pooling", ("sum / divisors", "sum * NAN / divisors"), "WRONG"),
        ("pooling", ("sum / divisors", "sum / no_such_name"), "FAILS"),
        ("loader, softmax loss, update", ("x - rate * direction", "x - rate * direction * 1.01f"), "WRONG"),
    ],
)
def test_a_faulty_kernel_is_found(run_check, family, fault, verdict):
    code, report = run_check("dropout", family, fault=fault)
    rows = {line[:30].strip(): line for line in report.splitlines()}
    assert code == 1 and rows[family].endswith(verdict) and rows["dropout"][-1].isdigit()
    assert f"WRONG on this device: {family}." in report


@pytest.mark.full
@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_all_families_pass(capsys, monkeypatch, profile):
    monkeypatch.setenv("VELES_LITE_KERNEL_PROFILE", profile)
    assert main(["devices", "--check"]) == 0
    assert f"the {profile} profile" in capsys.readouterr().out
