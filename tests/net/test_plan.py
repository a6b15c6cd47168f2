"""A plan is data that is worked out without a device, and that real runs carry out."""

import dataclasses

import numpy as np
import pytest

from tests.support import assert_close, device_for
from tests.training.test_keep import RESIDUAL, Watcher, run_of
from veles_lite.backends import OpenCLDevice, Target
from veles_lite.error import DeviceError, UserError
from veles_lite.net import Net
from veles_lite.net.layer import Traits, inherited_traits
from veles_lite.net.parameters import Parameters
from veles_lite.net.plan import Fused
from veles_lite.net.running import Mode, build_executable
from veles_lite.opencl import discovery
from veles_lite.znicz.batch_norm import BatchNorm
from veles_lite.znicz.conv import Conv

CONV = {"type": "conv", "n_kernels": 64, "kx": 3, "ky": 3, "padding": 1, "include_bias": False}
BATCH, SHAPE = 2, (4, 4, 64)


def resnet_block(conv="conv", norm="batch_norm"):
    layers = [
        CONV | {"type": conv, "name": "stem"},
        CONV | {"type": conv, "name": "conv1"},
        {"type": norm, "name": "bn1", "activation": "relu"},
        CONV | {"type": conv, "name": "conv2"},
        {"type": norm, "name": "bn2"},
        {"type": "add", "name": "sum", "inputs": ["bn2", "stem"], "activation": "relu"},
        {"type": "global_avg_pooling", "name": "pool"},
    ]
    return Net.from_layers(layers, SHAPE)


@pytest.fixture
def no_device(monkeypatch):
    def refuse(*args, **kwargs):
        raise DeviceError("This test may open no device.")

    monkeypatch.setattr(discovery, "candidates", refuse)
    with pytest.raises(DeviceError, match="may open no device"):
        OpenCLDevice()


def test_a_resnet_block_is_planned_for_training_without_a_device(no_device):
    plan = resnet_block().plan(BATCH, training=True)
    assert set(plan.fusions) == {
        Fused("inline", "bn2.output", "bn2", ("sum",)),
        Fused("inline", "gd_pool.err_input", "gd_pool", ("gd_sum",)),
    }
    assert (plan.step("bn2").writes, plan.buffer("bn2.output").live) == ((), ())
    assert set(plan.step("sum").reads) == {"conv2.output", "stem.output"}
    assert [step.phase for step in plan.steps] == ["forward"] * 7 + ["backward"] * 9

    (number,) = (number for number, step in enumerate(plan.steps) if step.recomputes)
    assert [step.unit for step in plan.steps[number : number + 2]] == ["bn1", "gd_conv2"]
    assert len(plan.buffer("bn1.output").live) == 2
    assert plan.buffer("gd_bn1.err_input").in_place_of == "gd_conv2.err_input"
    assert plan.buffer("pool.output").is_pinned
    assert plan.arena_bytes == 6 * plan.buffer("stem.output").nbytes


def test_outside_training_the_norms_are_folded_and_the_convolution_adds(no_device):
    plan = resnet_block().plan(BATCH)
    assert [step.unit for step in plan.steps] == ["stem", "conv1", "conv2", "sum", "pool"]
    assert plan.fusions == (Fused("residual", "conv2.output", "conv2", ("sum",)),)
    assert (plan.step("conv2").writes, plan.step("sum").reads) == (("sum.output",), ())


def test_a_plan_is_data_that_depends_on_the_target(no_device):
    plan, same = (resnet_block().plan(BATCH, training=True) for _ in range(2))
    assert plan == same and hash(plan) == hash(same)
    assert plan != resnet_block().plan(BATCH + 1, training=True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.steps = ()
    text = str(plan)
    assert "bn1 (recomputed)" in text and "bn2.output is computed inside sum" in text
    assert f"The arena has {plan.arena_bytes:,} bytes" in text

    on_a_gpu = resnet_block().plan(BATCH, training=True, device=Target("gpu"))
    assert not any(buffer.in_place_of for buffer in on_a_gpu.buffers)
    assert not any(step.recomputes for step in on_a_gpu.steps)
    assert not resnet_block().plan(BATCH, training=True, device="numpy").fusions


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Target("tpu"), "'cpu' or 'gpu'"),
        (lambda: Target(vector_width=3), "4, 8 or 16"),
        (lambda: Target(cores=0), "cores of a device"),
        (lambda: resnet_block().plan(0), "batch_size"),
        (lambda: resnet_block().plan(1).step("cnov1"), "'conv1'"),
        (lambda: run_of(RESIDUAL).plan, "initialize it first"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()


def test_a_run_on_opencl_carries_out_that_plan(rng, monkeypatch):
    net, device, launchers, builders = resnet_block(), device_for("cpu"), [], []
    plan = net.plan(BATCH, training=True, device=Target.of(device))
    build = BatchNorm.ocl_init
    monkeypatch.setattr(BatchNorm, "ocl_init", lambda unit: builders.append(unit.fusion_) or build(unit))
    executable = build_executable(Parameters(net, device), Mode(BATCH, training=True, backward=True))
    assert executable.plan == plan
    assert [fusion is not None for fusion in builders] == [False, True]  # Each builds once, already fused.

    units = {unit.name: unit for unit in executable.units["stem"].workflow}
    for buffer in plan.buffers:
        unit, attribute = buffer.name.split(".")
        array = getattr(units[unit], attribute)
        assert (array.owner is None, array.offset * array.itemsize) == (buffer.is_pinned, buffer.offset)
        assert buffer.is_pinned or array.owner.nbytes == plan.arena_bytes

    x, errors = (rng.standard_normal((BATCH, *shape), np.float32) for shape in (SHAPE, SHAPE[-1:]))
    device.on_launch = lambda kernel, event: launchers.append(kernel.owner)
    found = executable.gradients([x], [errors])
    runs = [name for index, name in enumerate(launchers) if launchers[index - 1 : index] != [name]]
    assert runs == [step.unit for step in plan.steps if step.unit != "gd_pool"]
    expected = net.gradients(x, err_output=errors, training=True, device="numpy")
    assert_close(found["stem/weights"], expected["stem/weights"])


class SameConv(Conv):
    MAPPING = "plan_test_same_conv"


class OtherNorm(BatchNorm):
    MAPPING = "plan_test_other_norm"

    def ocl_run(self):
        super().ocl_run()


class StaticNorm(OtherNorm):
    MAPPING = "plan_test_static_norm"
    TRAITS = Traits(static=True)


class ConfirmedNorm(BatchNorm):
    MAPPING = "plan_test_confirmed_norm"
    TRAITS = inherited_traits()

    def ocl_run(self):
        super().ocl_run()


def test_a_subclass_is_planned_by_what_it_declares(no_device):
    def plan_with(**types):
        return build_executable(Parameters(resnet_block(**types), Target()), Mode(BATCH, training=True)).plan

    built_in = plan_with()
    assert (
        built_in.fusions
        and plan_with(conv=SameConv.MAPPING) == plan_with(norm=ConfirmedNorm.MAPPING) == built_in
    )
    static, other = plan_with(norm=StaticNorm.MAPPING), plan_with(norm=OtherNorm.MAPPING)
    assert not static.fusions and not static.buffer("bn2.output").is_pinned
    assert not other.step("bn2").is_declared and other.buffer("conv2.output").is_pinned


@pytest.mark.parametrize("keep", ["needed", "all"])
def test_a_workflows_plan_has_the_users_units(keep):
    workflow = run_of(RESIDUAL, keep=keep)
    workflow.link_after_step(
        Watcher(workflow, name="watcher").link_attrs(workflow["conv"], ("watched", "output"))
    )
    workflow["norm"].view_group = "TRAINER"  # A colour in drawings has no bearing on the plan.
    workflow.initialize(device="numpy")
    plan = workflow.plan
    assert (plan.step("watcher").is_declared, plan.step("watcher").reads) == (False, ("conv.output",))
    assert plan.buffer("conv.output").is_pinned and plan.buffer("stem.output").is_pinned == (keep == "all")
    phases = [plan.step(name).phase for name in ("norm", "err_sum_stem", "updater")]
    assert phases == ["forward", "backward", "update"]
