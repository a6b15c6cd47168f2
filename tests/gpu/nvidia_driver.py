"""A script that compiles a program as NVIDIA's driver does, through two of its libraries. It needs no card.

It takes the source on stdin and the compiler's options as arguments. It writes the PTX to stdout, and to
stderr the errors, or else what the assembler says of each kernel.
"""

import ctypes
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p

ARCHITECTURE = "sm_90"


def compile_to_ptx(source, options):
    log, ptx = c_char_p(), c_char_p()
    options = " ".join([f"-cl-nv-arch {ARCHITECTURE} -nv-m64", *options]).encode()
    compile_program = ctypes.CDLL("libnvidia-nvvm.so.4").NvCliCompileProgram
    if compile_program(
        byref(c_char_p(source)), 1, byref(c_size_t(len(source))), options, byref(log), byref(ptx)
    ):
        sys.exit(log.value.decode())
    return ptx.value


def assemble(ptx):
    library, handle = ctypes.CDLL("libnvidia-ptxjitcompiler.so.1"), c_void_p()

    def log(kind):
        size = c_size_t()
        getattr(library, f"nvPTXCompilerGet{kind}LogSize")(handle, byref(size))
        text = ctypes.create_string_buffer(size.value + 1)
        getattr(library, f"nvPTXCompilerGet{kind}Log")(handle, text)
        return text.value.decode()

    options = (c_char_p * 2)(f"--gpu-name={ARCHITECTURE}".encode(), b"--verbose")
    if library.nvPTXCompilerCreate(byref(handle), c_size_t(len(ptx)), ptx):
        sys.exit("The assembler does not start.")
    if library.nvPTXCompilerCompile(handle, len(options), options):
        sys.exit(log("Error"))
    return log("Info")


if __name__ == "__main__":
    ptx = compile_to_ptx(sys.stdin.buffer.read(), sys.argv[1:])
    sys.stderr.write(assemble(ptx))
    sys.stdout.buffer.write(ptx)
