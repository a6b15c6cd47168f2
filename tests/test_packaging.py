"""The wheel holds every file of the package, and works outside a checkout."""

import configparser
import os
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).parents[1]
#: Where each folder of the checkout lies in the wheel.
FOLDERS = {"veles_lite": "veles_lite", "ocl": "veles_lite/ocl", "workflows": "veles_lite/workflows"}


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in found if not path.name.startswith(".")}


def files_to_ship():
    return {place / path for folder, place in FOLDERS.items() for path in files_in(PROJECT / folder)}


def test_setup_cfg_lists_every_package():
    (setup := configparser.ConfigParser()).read(PROJECT / "setup.cfg")
    assert set(setup["options"]["packages"].split()) == {"veles_lite.ocl"} | {
        ".".join(path.parent.parts) for path in files_to_ship()
    }


def test_a_wheel_holds_everything_and_trains_in_an_empty_folder(tmp_path):
    source, site, empty = tmp_path / "source", tmp_path / "site", tmp_path / "empty"
    for folder in FOLDERS:
        shutil.copytree(PROJECT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.rst", "LICENSE"):
        shutil.copy(PROJECT / name, source)
    # This builds a source distribution first and the wheel from that, so both have to be complete.
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", source], check=True, stdout=subprocess.DEVNULL
    )
    (wheel,) = (source / "dist").glob("*.whl")
    install = ["install", "--no-deps", "--no-index", "--no-compile", "--target", site, wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    assert {path for path in files_in(site) if path.parts[0] == "veles_lite"} == files_to_ship()

    empty.mkdir()
    done = subprocess.run(
        [site / "bin" / "veles-lite", "mnist", "-a", "ocl", "--epochs", "1"],
        cwd=empty,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert str(site / "veles_lite" / "workflows" / "data") in done.stderr and "Test accuracy" in done.stdout
