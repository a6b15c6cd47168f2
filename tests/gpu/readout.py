"""What NVIDIA's compiler makes of our kernels. ``python -m tests.gpu.readout`` lists the heaviest ones."""

import collections
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.gpu import compilers

_HEAVIEST = 20
_ROW = "{:<22}{:>7}{:>9}{:>11}{:>8}{:>8}{:>9}{:>14}{:>14}"


class KernelStats(NamedTuple):
    """One compiled kernel. Loads and stores are those of global memory, counted as they stand in the code."""

    registers: int
    #: The bytes of private arrays that the compiler could not keep in registers.
    stack: int
    spills: int
    doubles: int
    vector_accesses: int
    scalar_accesses: int
    long_divisions: int


def bodies_of(source):
    """The PTX of each kernel, by name."""
    ptx, _ = compilers.nvidia(source)
    return dict(re.findall(r"^(?:\.visible )?\.entry (\w+)\((.*?)^}", ptx, re.MULTILINE | re.DOTALL))


def kernels_of(source):
    """The `KernelStats` of each kernel, by name."""
    (_, report), found = compilers.nvidia(source), {}
    for name, body in bodies_of(source).items():
        figures = re.search(
            rf"properties for {name}\n.*?(\d+) bytes stack frame, (\d+) bytes spill.*?Used (\d+) reg",
            report,
            re.DOTALL,
        )
        stack, spills, registers = map(int, figures.groups())
        stack = max([stack, *map(int, re.findall(r"__local_depot\d*\[(\d+)", body))])
        accesses = re.findall(r"\b(?:ld|st)\.global\S*", body)
        vectors = sum(".v2." in access or ".v4." in access for access in accesses)
        doubles, divisions = (len(re.findall(x, body)) for x in (r"\w\.f64\b", r"\b(?:div|rem)\.[su]64\b"))
        found[name] = KernelStats(
            registers, stack, spills, doubles, vectors, len(accesses) - vectors, divisions
        )
    return found


def main():
    from tests.gpu import cards, programs, workloads

    traffic = collections.defaultdict(collections.Counter)
    for launch in programs.collect(cards.device_like(cards.CARDS["nvidia"]), workloads.REAL).launches:
        traffic[launch.kernel][launch.source] += sum(each.end - each.start for each in launch.operands)
    total = sum(by_source.total() for by_source in traffic.values())
    print(
        "Kernels are sorted by the bytes of their arrays in real nets. Loads and stores are counted in each\n"
        "kernel's heaviest build. The other columns show the worst value among its builds."
    )
    print(
        _ROW.format(
            "Kernel",
            "Bytes",
            "Builds",
            "Registers",
            "Stack",
            "Spills",
            "Doubles",
            "Vector/scalar",
            "64-bit div.",
        )
    )
    for name in sorted(traffic, key=lambda name: -traffic[name].total())[:_HEAVIEST]:
        with ThreadPoolExecutor() as pool:
            stats = [each[name] for each in pool.map(kernels_of, dict(traffic[name].most_common()))]
        worst = KernelStats(*map(max, zip(*stats, strict=True)))
        share = f"{traffic[name].total() / total:.1%}"
        accesses = f"{stats[0].vector_accesses}/{stats[0].scalar_accesses}"
        resources = worst.registers, worst.stack, worst.spills, worst.doubles
        print(_ROW.format(name, share, len(stats), *resources, accesses, worst.long_divisions))


if __name__ == "__main__":
    main()
