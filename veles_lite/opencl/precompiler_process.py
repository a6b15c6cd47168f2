"""A script that puts the machine code of kernels into the cache of the PoCL that pip installs.

``precompiling.py`` runs it with the name of a device. Each line of its input is a job in JSON, and it answers
with an empty line once that is done.
"""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

#: The script ends if a job, or the wait for one, takes longer than this.
_TIMEOUT_SECONDS = 120


def main(device_name: str) -> None:
    signal.alarm(_TIMEOUT_SECONDS)
    # What a runtime prints must not be taken for an answer.
    answers = os.dup(1)
    os.dup2(2, 1)
    import pyopencl as cl

    # Importing veles_lite might not work in this process, so the files are run by their paths.
    new_processors, pocl_cache = (
        runpy.run_path(str(Path(__file__).with_name(name))) for name in ("new_processors.py", "pocl_cache.py")
    )
    platform = next(filter(new_processors["is_pip_pocl"], cl.get_platforms()))
    device = next(each for each in platform.get_devices() if each.name == device_name)
    new_processors["replace_generic_cpu_name"](device)
    context = cl.Context([device])
    for line in sys.stdin:
        signal.alarm(_TIMEOUT_SECONDS)
        bitcode, kernel, group_size = json.loads(line)
        pocl_cache["generate_code"](pocl_cache["load"](context, Path(bitcode), []), kernel, group_size)
        os.write(answers, b"\n")


if __name__ == "__main__":
    main(sys.argv[1])
