"""``make gpu``: all that a first run on a card should tell, within half an hour, in one file to send in."""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from veles_lite.backends import select_device

_PROJECT = Path(__file__).parents[1]
_NVIDIA_CARD, _DRIVER_LISTS = Path("/dev/nvidiactl"), Path("/etc/OpenCL/vendors")


class Part(NamedTuple):
    #: The part is stopped after this time, so that the later parts still get their turn.
    minutes: float
    #: Each command is the words that follow ``python -m``.
    commands: Sequence[Sequence[str]]


def parts(batch: int) -> dict[str, Part]:
    """Return the parts to run, with the most informative first."""
    bench = "benchmarks", "--no-compile", "--no-cold", f"--batch={batch}", "--only"
    resnets, others = ("resnet18", "resnet50"), ("mobilenet_v2", "vit_tiny_patch16_224")
    # The other test files import what a card's machine may lack.
    marked = [
        path for path in sorted(_PROJECT.glob("tests/**/test_*.py")) if "mark.kernels" in path.read_text()
    ]
    tests = (
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "-m",
        "kernels",
        "-k",
        "not cpu and not numpy",
    )
    return {
        "check": Part(3, [("veles_lite", "devices"), ("veles_lite", "devices", "--check")]),
        "resnets": Part(6, [(*bench, "real", "--models", name) for name in resnets]),
        "profile": Part(4, [("benchmarks.kernels", f"--batch={batch}", name) for name in resnets]),
        "products": Part(2, [(*bench, "products")]),
        "tests": Part(5, [(*tests, *(str(path.relative_to(_PROJECT)) for path in marked))]),
        "others": Part(
            7,
            [
                *((*bench, "real", "--models", name) for name in others),
                (*bench, "sequences"),
                (*bench, "training", "--nets", "mlp", "vgg6"),
            ],
        ),
    }


def run_part(name: str, part: Part, note: Callable[[str], None]) -> str:
    """Run one part and return its line for the summary. A failing command does not stop the others."""
    started, verdict = time.monotonic(), "done"
    for words in part.commands:
        note(f"\n$ python -m {subprocess.list2cmdline(words)}\n")
        try:
            code = _run(words, started + 60 * part.minutes - time.monotonic(), note)
        except psutil.TimeoutExpired:
            note(f"\nStopped: the part has had its {part.minutes:g} minutes.\n")
            verdict = "STOPPED"
            break
        if code:
            note(f"Exit code {code}\n")
            verdict = "FAILED"
    return f"{name:<10}{time.monotonic() - started:>5.0f} s  {verdict}"


def _run(words: Sequence[str], seconds: float, note: Callable[[str], None]) -> int:
    command = [sys.executable, "-u", "-m", *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with psutil.Popen(command, cwd=_PROJECT, **pipes) as process, ThreadPoolExecutor(1) as reader:
        reader.submit(lambda: [note(line) for line in process.stdout])
        try:
            return process.wait(max(seconds, 0))
        finally:
            _kill(process)


def _kill(process: psutil.Process) -> None:
    """Stop a process and its children, which would otherwise keep the card busy."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


def _name_nvidias_driver(note: Callable[[str], None]) -> None:
    """Make NVIDIA's OpenCL library findable. A rented machine often lacks the file that lists it."""
    is_listed = "OCL_ICD_VENDORS" in os.environ or any(_DRIVER_LISTS.glob("*nvidia*.icd"))
    if _NVIDIA_CARD.exists() and not is_listed:
        os.environ["OCL_ICD_VENDORS"] = "libnvidia-opencl.so.1"
        note("NVIDIA's OpenCL driver is not listed, so OCL_ICD_VENDORS=libnvidia-opencl.so.1 is set.\n")


def main(argv: Sequence[str] | None = None) -> int:
    names = list(parts(1))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the parts to run")
    parser.add_argument("--batch", type=int, default=64, help="for the real nets (default: 64)")
    parser.add_argument("--out", type=Path, default=Path("gpu-results.txt"), help="the file to add to")
    parser.add_argument("--anyway", action="store_true", help="go on although the best device is no GPU")
    arguments = parser.parse_args(argv)
    with arguments.out.open("a", encoding="utf-8") as results:

        def note(text: str) -> None:
            for file in (results, sys.stdout):
                print(text, end="", file=file, flush=True)

        _name_nvidias_driver(note)
        device = select_device("auto")
        note(f"\n{time.ctime()}: the best device is {device}: {device.reason.rstrip('.')}.\n")
        if getattr(device, "kind", None) != "GPU" and not arguments.anyway:
            note("That is no GPU. To go on with it, give --anyway.\n")
            return 2
        every = parts(arguments.batch)
        summary = [run_part(name, every[name], note) for name in arguments.only]
        note("\n" + "\n".join(summary) + "\n")
    print(f"\nThe results are in {arguments.out}.")
    return int(not all(line.endswith("done") for line in summary))


if __name__ == "__main__":
    sys.exit(main())
