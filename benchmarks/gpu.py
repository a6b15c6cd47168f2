"""``make gpu``: all that a first run on a card should tell, in one file to send in."""

import argparse
import subprocess
import sys
from pathlib import Path

from veles_lite.backends import select_device

_TESTS = ("pytest", "-q", "--tb=short", "-m", "kernels", "-k", "not cpu and not numpy")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-results.txt"))
    parser.add_argument("--anyway", action="store_true", help="go on although the best device is no GPU")
    arguments, for_benchmark = parser.parse_known_args()
    device = select_device("auto")
    if getattr(device, "kind", None) != "GPU" and not arguments.anyway:
        parser.error(f"the best device is {device}: {device.reason}")
    steps = [
        ("veles_lite", "devices"),
        ("veles_lite", "devices", "--check"),
        _TESTS,
        ("benchmarks", *(for_benchmark or ("--only", "products", "training", "real", "--no-compile"))),
    ]
    with arguments.out.open("w", encoding="utf-8", buffering=1) as results:

        def note(line: str) -> None:
            print(line, end="", flush=True)
            results.write(line)

        codes = []
        for words in steps:  # One that fails, or crashes the driver, does not stop the others.
            note(f"\n$ python -m {subprocess.list2cmdline(words)}\n")
            command = [sys.executable, "-u", "-m", *words]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            with subprocess.Popen(command, text=True, errors="replace", **pipes) as step:
                for line in step.stdout:
                    note(line)
            note(f"Exit code {step.returncode}\n")
            codes.append(step.returncode)
    print(f"\nThe results are in {arguments.out}.")
    return int(any(codes))


sys.exit(main())
