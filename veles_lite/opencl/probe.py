"""A script that tries OpenCL, so that a runtime which crashes takes down this process alone.

``discovery.py`` runs it. Without arguments it only lists the platforms. Given the indices of a platform and a
device, build options and the paths of the files of a program, it runs the kernel of ``probe.cl`` there.
"""

import runpy
import sys
from pathlib import Path

import numpy as np
import pyopencl as cl


def main(arguments: list[str]) -> None:
    platforms = cl.get_platforms()
    if not arguments:
        return
    device = platforms[int(arguments[0])].get_devices()[int(arguments[1])]
    # Importing veles_lite might not work in this process, so the file is run by its path.
    new_processors = runpy.run_path(str(Path(__file__).with_name("new_processors.py")))
    new_processors["replace_generic_cpu_name"](device)
    context = cl.Context([device])
    queue = cl.CommandQueue(context)
    program = cl.Program(context, "".join(Path(file).read_text(encoding="utf-8") for file in arguments[3:]))
    program.build(f"-cl-kernel-arg-info {arguments[2]}", cache_dir=False)
    squares = np.zeros(8, np.float32)
    buffer = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, squares.nbytes)
    program.squares(queue, squares.shape, (1,), buffer, None)
    cl.enqueue_copy(queue, squares, buffer)
    if not np.array_equal(squares, np.arange(8) ** 2):
        sys.exit("a test kernel gave wrong numbers")


if __name__ == "__main__":
    main(sys.argv[1:])
