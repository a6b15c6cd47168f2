"""``keep="needed"``: buffers reuse each other's memory, and training computes the same."""

import copy
import os

import numpy as np
import pytest

from tests.gpu.cards import CARDS, device_like
from tests.snapshots.support import images, new_run, trained
from tests.support import assert_close, device_for
from veles_lite.config import root
from veles_lite.error import ConfigError, UserError
from veles_lite.net import Net, planner
from veles_lite.snapshots import resume, save_snapshot
from veles_lite.units import Unit

GRAPHS = int(os.environ.get("SWEEP_EXAMPLES", 24))
CONV = {"type": "conv", "n_kernels": 4, "kx": 3, "ky": 3, "padding": 1}
SHAPE = (6, 6, 4)
#: Each keeps the shape. The second part of an entry takes two inputs.
UNARY = [
    [CONV],
    [CONV | {"activation": "relu"}],
    [
        CONV | {"kx": 1, "ky": 1, "padding": 0, "include_bias": False},
        {"type": "batch_norm", "activation": "relu"},
    ],
    [CONV | {"groups": 4}, {"type": "batch_norm"}, {"type": "activation_silu"}],
    [{"type": "batch_norm", "activation": "relu"}, CONV | {"frozen": True}],
    [{"type": "batch_norm", "activation": "silu"}, CONV | {"groups": 4}, {"type": "batch_norm"}],
    [CONV | {"activation": "relu6"}, CONV | {"groups": 4, "activation": "tanh"}],
    [{"type": "batch_norm"}, {"type": "drop_path", "dropout_ratio": 0.3}],
    [{"type": "layer_norm"}, {"type": "dense", "output_sample_shape": 4}],
    [{"type": "activation_gelu"}, CONV],
    [{"type": "activation_sigmoid"}],
    [{"type": "activation_softmax"}],
    [{"type": "dropout", "dropout_ratio": 0.2}],
    [{"type": "max_pooling", "kx": 3, "ky": 3, "sliding": 1, "padding": 1}],
    [{"type": "avg_pooling", "kx": 3, "ky": 3, "sliding": 1, "padding": 1}],
    [{"type": "reshape", "shape": (36, 4)}, {"type": "activation_relu"}, {"type": "reshape", "shape": SHAPE}],
    [{"type": "transpose", "axes": (2, 1, 3)}],
    [{"type": "norm"}],
]
BINARY = [
    [{"type": "add"}],
    [{"type": "add", "activation": "relu"}],
    [{"type": "expression", "formula": "x0 * tanh(gain * x1)", "parameters": {"gain": 0.5}}],
    [{"type": "expression", "formula": "x0 - x1 / 2"}],
    [{"type": "concat"}, CONV],
    [{"type": "matmul", "transpose_b": True}, {"type": "dense", "output_sample_shape": 4}],
]
RESIDUAL = [
    CONV | {"name": "stem"},
    {"type": "batch_norm", "name": "norm", "activation": "relu"},
    CONV | {"name": "conv"},
    {"type": "batch_norm", "name": "last_norm"},
    {"type": "add", "name": "sum", "inputs": ["stem", "last_norm"], "activation": "relu"},
    {"type": "softmax", "name": "head"},
]


def random_graph(seed, blocks=6):
    random, layers, ends = np.random.default_rng(seed), [CONV | {"name": "stem"}], ["stem"]
    for number in range(blocks):
        kinds = BINARY if random.random() < 0.4 else UNARY
        first, *others = kinds[random.integers(len(kinds))]
        inputs = [ends[-1], str(random.choice(ends))] if kinds is BINARY else [ends[-1]]
        layers += [first | {"inputs": inputs}, *others]
        ends.append(f"block{number}")
        layers[-1] = layers[-1] | {"name": ends[-1]}
    return [*layers, {"type": "softmax"}]


def run_of(layers, **settings):
    loader = {"pipeline": [{"type": "normalize", "mean": 60, "std": 60}], "minibatch_size": 12}
    settings |= {"gd_config": {"learning_rate": 0.01}, "updater_config": {"clip_norm": 1}}
    return new_run(layers, settings.pop("epochs", 1), images(train=36, test=4), loader, **settings)


def poisoned(workflow, device):
    """Before each unit runs, write NaN to all parts of the arena that the plan says are unused."""
    workflow.initialize(device=device)
    arena, plan = workflow.memory_policy.planner.arena, workflow.plan

    def poisoning(run, step):
        def poison_and_run():
            for number, block in arena.blocks.items():
                is_held = np.zeros(block.size, bool)
                for buffer in (buffer for buffer in plan.buffers if buffer.block == number):
                    if any(step in steps[1:] for steps in buffer.live):
                        is_held[buffer.offset // block.itemsize :][: buffer.nbytes // block.itemsize] = True
                block.map_write()
                block.mem[~is_held] = np.nan
            run()

        return poison_and_run

    for unit in workflow.units:
        unit.run = poisoning(unit.run, arena.steps[id(unit)])
    workflow.run()
    return workflow


@pytest.fixture
def repeating(monkeypatch):
    monkeypatch.setattr(planner, "_OPERATIONS_PER_RECOMPUTED_BYTE", 1)


def assert_alike(run, other):
    """A bias before batch norm has no gradient, and learns only rounding errors."""
    state = run.net.state_dict()
    for name, values in other.net.state_dict().items():
        if max(np.abs(x).max() for x in (values, state[name])) > 1e-7 or np.isnan(state[name]).any():
            assert_close(state[name], values)


def assert_follows(layers, device):
    reference = trained(run_of(layers, keep="all"), device)
    planned = poisoned(run_of(layers, keep="needed"), device)
    assert planned.plan.arena_bytes
    assert_alike(planned, reference)


def test_needed_follows_all_on_random_graphs(repeating):
    for seed in range(GRAPHS):
        assert_follows(random_graph(seed), device_for("numpy"))


@pytest.mark.parametrize(("backend", "zero_copy"), [("cpu", True), ("cpu", False), ("gpu", False)])
def test_needed_follows_all_with_kernels(backend, zero_copy, repeating):
    for seed in range(GRAPHS // 8 if backend == "cpu" else GRAPHS // 24):
        assert_follows(random_graph(seed), device_for(backend, zero_copy=zero_copy))


@pytest.mark.parametrize("zero_copy", [True, False])
def test_needed_follows_all_on_a_card_that_aligns_to_4096_bytes(zero_copy, repeating):
    device = device_like(CARDS["apple"], zero_copy=zero_copy)
    assert device.alignment == 4096
    for layers in (RESIDUAL, *map(random_graph, range(GRAPHS // 24))):
        assert_follows(layers, device)


@pytest.mark.parametrize("precision", ["float", "double"])
def test_an_arena_keeps_to_the_devices_alignment(precision, repeating, monkeypatch):
    root.common.engine.precision_type = precision
    monkeypatch.setattr(type(device := device_for("numpy")), "alignment", 4096)
    for seed in range(GRAPHS // 4):
        plan = poisoned(run_of(random_graph(seed), keep="needed"), device).plan
        starts = {buffer.offset for buffer in plan.buffers}
        assert len(starts) > 3 and not any(start % 4096 for start in starts)


@pytest.mark.kernels
def test_kernels_use_buffers_only_while_they_are_live(repeating):
    arrays = images(train=3, test=0)
    runs = [
        new_run(
            RESIDUAL,
            1,
            {"x_train": arrays["x_train"], "y_train": arrays["y_train"]},
            {"validation_ratio": 0},
            keep=keep,
        )
        for keep in ("all", "needed")
    ]
    reference, planned = (trained(run, device_for("cpu")).net.state_dict() for run in runs)
    assert_close(planned["stem/weights"], reference["stem/weights"])


@pytest.mark.full
def test_fused_kernels_follow_numpy_on_random_graphs(repeating):
    """With vectors as wide as the channels, formulas take sums too, and write over what they read."""
    for seed in range(GRAPHS // 2):
        layers = random_graph(seed, blocks=8)
        fused = poisoned(run_of(layers, keep="needed"), device_for("cpu", vector_width=4))
        assert_alike(fused, trained(run_of(layers, keep="all"), device_for("numpy")))


def test_the_poison_finds_a_layer_that_needs_more_than_it_says(monkeypatch):
    monkeypatch.setattr("veles_lite.znicz.batch_norm.BatchNorm.kept_for_backward", lambda self: ())
    with pytest.raises(UserError, match="went bad"):
        poisoned(run_of(RESIDUAL, keep="needed"), device_for("numpy"))


def test_a_deep_net_needs_little_more_than_its_backward_pass_reads(repeating):
    block = [CONV, {"type": "batch_norm", "activation": "relu"}]
    workflow = trained(run_of([*[block] * 10, {"type": "softmax"}], keep="needed"))
    plan, one = workflow.plan, 1792 * 4
    assert sum(buffer.nbytes for buffer in plan.buffers if not buffer.is_pinned) > 36 * one
    assert plan.arena_bytes <= 14 * one
    assert sum(isinstance(unit, planner.Recompute) for unit in workflow) >= 9


def test_an_arena_is_split_at_the_largest_allocation(monkeypatch):
    monkeypatch.setattr(type(device := device_for("numpy")), "max_allocation", 20_000)
    workflow = poisoned(run_of(RESIDUAL, keep="needed"), device)
    assert len(workflow.plan.blocks) > 1
    assert all(block.nbytes <= 20_000 for block in workflow.memory_policy.planner.arena.blocks.values())


class Watcher(Unit):
    def run(self):
        self.seen = self.watched.mem.copy()


def test_what_is_linked_or_listed_is_kept_and_the_rest_says_so():
    runs = [run_of(RESIDUAL, keep=keep) for keep in ("all", ["co*"])]
    for run in runs:
        run.link_after_step(Watcher(run, name="watcher").link_attrs(run["last_norm"], ("watched", "output")))
    reference, planned = map(trained, runs)
    assert_close(planned["watcher"].seen, reference["watcher"].seen)
    assert_close(planned["conv"].output.mem, reference["conv"].output.mem)
    assert_close(planned["gd_conv"].err_input.mem, reference["gd_conv"].err_input.mem)
    for read in (lambda: planned["stem"].output.mem, lambda: np.array(planned["gd_norm"].err_input)):
        with pytest.raises(ConfigError, match=r"(output|err_input)' of .* was not kept.*keep="):
            read()
    assert planned["stem"].output.shape == reference["stem"].output.shape


def test_a_list_keeps_all_and_a_net_what_is_needed():
    of_list, of_net = (trained(run_of(x)) for x in (RESIDUAL, Net.from_layers(RESIDUAL, (6, 6, 2))))
    assert of_list["stem"].output.lease is None and of_net["stem"].output.lease is not None


@pytest.mark.parametrize(("keep", "message"), [("some", "keep is"), (1, "keep is"), (["cnov"], "'conv'")])
def test_mistakes(keep, message):
    with pytest.raises(ConfigError, match=message):
        trained(run_of(RESIDUAL, keep=keep))


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_a_run_goes_on_to_the_bit_when_resumed_copied_or_initialized_again(backend, repeating, tmp_path):
    device = device_for(backend)
    reference, first = (trained(run_of(RESIDUAL, keep="needed", epochs=n), device) for n in (2, 1))
    save_snapshot(first, tmp_path / "first.safetensors")
    for second in (run_of(RESIDUAL, keep="needed"), copy.deepcopy(first), first):
        second.decision.max_epochs = 2
        second.initialize(device=device)
        resume(second, tmp_path / "first.safetensors", device=device)
        second.run()
        np.testing.assert_equal(second.net.state_dict(), reference.net.state_dict())
        assert [unit.name for unit in second] == [unit.name for unit in reference]


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
@pytest.mark.parametrize(
    ("after", "message"),
    [
        ([CONV], "bad is Expression 'log', whose input"),
        ([{"type": "dropout", "dropout_ratio": 0.1}, CONV], "bad is Expression 'log' or Dropout.* keep="),
    ],
)
def test_a_nan_is_traced_to_its_layer(backend, after, message):
    layers = [
        *RESIDUAL[:-1],
        {"type": "expression", "name": "log", "formula": "log(x - 1)"},
        *after,
        RESIDUAL[-1],
    ]
    with pytest.raises(UserError, match=message):
        trained(run_of(layers, keep="needed"), device_for(backend))


def test_the_errors_of_a_nets_parts_are_joined_and_not_summed():
    parts = [{"type": "split", "parts": 2, "part": n, "name": f"part{n}", "inputs": ["stem"]} for n in (0, 1)]
    product = {"type": "expression", "formula": "x0 * tanh(x1)", "inputs": ["part0", "part1"]}
    net = Net.from_layers([RESIDUAL[0], *parts, product, RESIDUAL[-1]], (6, 6, 2))
    assert_follows(net, device_for("numpy"))
    assert type(run_of(net)["err_sum_stem"]).__name__ == "Concat"
