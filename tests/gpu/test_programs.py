"""Each vendor's compiler accepts the programs for its card, and the launches stay within its limits."""

import functools
import itertools
import math
import re

import pytest

from tests.gpu import compilers, readout, workloads
from tests.gpu.cards import CARDS, device_like
from tests.gpu.programs import KERNEL_FILES, collect, files_of, kernel_definitions, precision_of
from veles_lite.backends import OpenCLDevice

#: Apple's compiler cannot be had without a Mac, so the strict one stands in.
COMPILERS = {
    "nvidia": compilers.nvidia,
    "intel": compilers.intel,
    "amd": compilers.amd,
    "apple": compilers.strict,
}
SWEEPS = ["usual", pytest.param("all", marks=pytest.mark.full)]
CPU_ONLY = {file for file, text in KERNEL_FILES.items() if '#include "cpu_only.cl"' in text} | {"cpu_only.cl"}


@functools.cache
def collected(card, sweep="usual"):
    return collect(device_like(CARDS[card]), workloads.USUAL if sweep == "usual" else workloads.ALL)


@functools.cache
def collected_for_a_cpu():
    return collect(OpenCLDevice(profile="cpu"), [workloads.cpu_only_kernels, workloads.rarer_layers])


def assert_build(compiler, sources):
    refused = compilers.refusals(compiler, sources)
    first = [f"{files_of(source)}: {message}" for source, message in refused.items()][:3]
    assert sources and not refused, f"{len(refused)} of {len(sources)} are refused:\n" + "\n".join(first)


@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_file_is_collected(card):
    missed = set(KERNEL_FILES) - CPU_ONLY - collected(card).files
    assert not missed, f"No workload builds {missed} for a GPU. Add one to tests/gpu/workloads.py."


def test_every_kernel_is_collected_in_some_profile():
    assert collected_for_a_cpu().files >= CPU_ONLY
    missed = set(kernel_definitions()) - collected("nvidia").kernels - collected_for_a_cpu().kernels
    assert not missed, f"No workload builds {missed}. Add one to tests/gpu/workloads.py."


def test_all_precisions_are_collected():
    assert set(map(precision_of, collected("nvidia").programs)) == {"float16", "float32", "float64"}
    assert set(map(precision_of, collected("apple").programs)) == {"float16", "float32"}


@pytest.mark.parametrize("sweep", SWEEPS)
@pytest.mark.parametrize("card", CARDS)
def test_launches_keep_within_the_limits(card, sweep):
    limits, launches = CARDS[card], collected(card, sweep).launches
    assert sum(each.start > 0 for launch in launches for each in launch.operands) > 100
    for launch in launches:
        where = launch.owner, launch.kernel
        assert launch.argument_bytes <= limits.argument_bytes, where
        assert launch.local_bytes <= limits.local_bytes, where
        assert math.prod(launch.local_size) <= limits.group_size, where
        groups = [size / own for size, own in zip(launch.global_size, launch.local_size, strict=True)]
        # NVIDIA's cards have at most 65,535 groups along each axis but the first.
        assert all(count.is_integer() for count in groups) and max(groups[1:], default=0) < 2**16, where
        assert not any(each.start % limits.alignment for each in launch.operands), where


@pytest.mark.parametrize("sweep", SWEEPS)
def test_no_kernel_writes_a_buffer_that_overlaps_another_of_its_own(sweep):
    for launch in collected("apple", sweep).launches:
        for one, other in itertools.product((x for x in launch.operands if x.is_written), launch.operands):
            is_apart = one.parent != other.parent or one.end <= other.start or other.end <= one.start
            assert is_apart or one.buffer == other.buffer, (launch.owner, launch.kernel)


@pytest.mark.parametrize("card", CARDS)
def test_each_kernel_builds(card):
    assert_build(COMPILERS[card], collected(card).sample())


@pytest.mark.full
@pytest.mark.parametrize("card", CARDS)
def test_all_programs_build(card):
    assert_build(COMPILERS[card], list(collected(card, "all").programs))


@pytest.mark.full
def test_all_programs_build_for_intels_integrated_gpus():
    assert_build(functools.partial(compilers.intel, device="tgllp"), list(collected("intel", "all").programs))


@pytest.mark.parametrize("sweep", SWEEPS)
@pytest.mark.parametrize("options", [(), ("-U__clang__",)], ids=["as clang", "as another compiler"])
def test_both_profiles_are_standard_opencl_c(options, sweep):
    sources = [*collected("nvidia", sweep).programs, *collected_for_a_cpu().programs]
    assert_build(lambda source: compilers.strict(source, *options), sources)


@pytest.mark.parametrize("sweep", SWEEPS)
def test_nvidias_code_stays_in_registers_and_in_its_precision(sweep):
    found = collected("nvidia", sweep)
    for source in found.sample() if sweep == "usual" else found.programs:
        by_kernel = readout.kernels_of(source)
        assert sorted(by_kernel) == sorted(found.programs[source])
        for name, stats in by_kernel.items():
            assert (stats.stack, stats.spills, stats.long_divisions) == (0, 0, 0), (name, stats)
            assert bool(stats.doubles) <= (precision_of(source) == "float64"), (name, stats)


@pytest.mark.parametrize("kernel", ["walk_forward", "walk_backward", "global_avg_pooling", "move_values"])
def test_aligned_values_are_loaded_in_vectors(kernel):
    source = next(launch.source for launch in collected("nvidia").launches if launch.kernel == kernel)
    assert re.search(r"ld\.global(\.nc)?\.v4", readout.bodies_of(source)[kernel])


def test_a_card_divides_as_exactly_as_a_cpu():
    source = "__kernel void k(__global float *x) { x[0] = x[1] / sqrt(x[2]); }"
    assert re.findall(r"(?:div|r?sqrt)\.\S+", readout.bodies_of(source)["k"]) == ["sqrt.rn.f32", "div.rn.f32"]


@pytest.mark.parametrize(
    ("compiler", "fault", "complaint"),
    [
        ("nvidia", "#define UNPACK(...) __VA_ARGS__", "variadic macros"),
        ("apple", "#define UNPACK(...) __VA_ARGS__", "variadic macros"),
        ("apple", "typedef float4 quad;", "typedef redefinition"),
        ("apple", "int4 bits(float4 x) { return JOIN(as_, JOIN(int, 4))(x); }", "as___int4"),
        ("apple", "double twice(double x) { return 2 * x; }", "cl_khr_fp64"),
        ("amd", "int4 bits(float4 x) { return x; }", "incompatible"),
        (
            "intel",
            f"__kernel void k({', '.join(f'__global int *a{n}' for n in range(300))}) {{}}",
            "limit: 2048",
        ),
    ],
    ids=lambda value: value[:24],
)
def test_a_fault_in_a_real_program_is_caught(compiler, fault, complaint):
    source = next(source for source in collected(compiler).programs if "vector.cl" in files_of(source))
    COMPILERS[compiler](source)
    with pytest.raises(compilers.Refusal, match=complaint):
        COMPILERS[compiler](f"{source}\n{fault}\n")


def test_the_readout_sees_what_it_looks_for():
    source = """__kernel void k(__global float *x, __global long *places) {
        float held[40];
        for (int i = 0; i < 40; i++) held[places[i]] = x[i];
        x[0] = held[places[40] / places[41]] * 0.1;
    }"""
    stats = readout.kernels_of(source)["k"]
    assert stats.stack == 160 and stats.doubles and stats.long_divisions and stats.scalar_accesses
