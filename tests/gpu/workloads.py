"""Nets, tasks and precisions for a device to work on, through the calls that users make.

Nothing here looks at a result, since `programs.collect` leaves the launches out.
"""

import functools

import numpy as np

import veles_lite
from benchmarks import machine
from benchmarks.nets import NETS, real_module
from veles_lite import functional
from veles_lite.checkup import families
from veles_lite.config import root
from veles_lite.net import Net
from veles_lite.net.parameters import Parameters
from veles_lite.net.running import Mode, build_executable
from veles_lite.znicz import blocks
from veles_lite.znicz.standard_workflow import StandardWorkflow

REAL_NETS = ("resnet50", "mobilenet_v2", "efficientnet_b0", "convnext_tiny", "vit_tiny_patch16_224")
HEAD = {"type": "softmax"}
ADAM = {"optimizer": "adam", "weights_decay": 1e-4}


def train(device, layers, x, y=None, loader=(), **settings):
    """Run two training steps, a validation and a prediction."""
    arrays = {"x_train": x, "y_train": np.arange(len(x)) % 4 if y is None else y}
    arrays |= {"x_valid": x[:4], "y_valid": arrays["y_train"][:4]}
    workflow = StandardWorkflow(
        layers=layers,
        loader_name="arrays",
        loader_config={"arrays": arrays, "minibatch_size": len(x) // 2, **dict(loader)},
        decision_config={"max_epochs": 1},
        **{"keep": "needed", "gd_config": {"gradient_moment": 0.9}} | settings,
    )
    workflow.initialize(device=device)
    workflow.run()
    veles_lite.load_model(workflow, device=device, batch_size=1).predict(x[:1])


def both_passes(device, shape, layers, dtype=np.float32):
    root.common.engine.precision_type = np.dtype(dtype).name
    net = Net.from_layers(layers, {"input": shape[1:]})
    mode = Mode(shape[0], training=True, backward=True, of_inputs=True)
    executable = build_executable(Parameters(net, device), mode)
    executable.gradients([np.zeros(shape, dtype)], [np.zeros(executable.outputs[0].shape, dtype)])


def photos(count, side):
    return np.zeros((count, side, side, 3), np.uint8)


def sequences(count, longest, *channels):
    return [np.ones((1 + n * (longest - 1) // (count - 1), *channels), np.float32) for n in range(count)]


def device_check(device):
    for shape, layers in families.NETS.values():
        both_passes(device, shape, layers)
    for settings in families.trainings().values():
        workflow = StandardWorkflow(loader_name="arrays", decision_config={"max_epochs": 3}, **settings)
        workflow.initialize(device=device)
        workflow.run()


def resnet18(device):
    pipeline = [{"type": "random_resized_crop", "size": 112}, "random_horizontal_flip"]
    train(device, blocks.resnet18(), photos(32, 128), loader={"pipeline": pipeline})


def tasks(device):
    table, dense = np.eye(64, 13, dtype=np.float32), [{"type": "dense"}]
    train(device, dense, table, table[:, :2], loss_function="mse", loader={"normalization_type": "linear"})
    train(device, dense, table, table[:, :2], loss_function="huber", loader={"normalization_type": "exp"})
    train(device, dense, table, table[:, :5], loss_function="binary", gd_config=ADAM)
    masks = np.arange(8 * 32 * 32).reshape(8, 32, 32) % 3
    options = {"loss_function": "pixels", "evaluator_config": {"dice": 1, "class_weights": "balanced"}}
    train(device, blocks.unet((32, 32, 3), depth=1), photos(8, 32), masks, **options)


def signals(device):
    layers = [
        {"type": "conv1d", "n_kernels": 16, "kx": 3, "padding": 1},
        {"type": "max_pooling1d", "kx": 2},
        {"type": "avg_pooling1d", "kx": 2},
        {"type": "lstm", "output_sample_shape": 32},
        HEAD,
    ]
    train(device, layers, sequences(16, 40, 3), loader={"layout": "NTC"})


def lstm(device):
    train(
        device,
        [{"type": "lstm", "output_sample_shape": 256}, HEAD],
        sequences(256, 100, 64),
        loader={"layout": "NTC"},
    )


def rarer_layers(device):
    for layers in (
        [{"type": "global_max_pooling"}],
        [{"type": "tracked_instance_norm"}, {"type": "tracked_instance_norm", "frozen": True}],
        [{"type": "stochastic_pool_depool", "kx": 2, "ky": 2}],
        [{"type": "expression", "formula": "x * sigmoid(b * x)", "parameters": {"b": 1.0}}],
        [{"type": "drop_path"}, {"type": "activation_log_softmax", "axis": 1}],
        [{"type": "reduce", "operation": "max", "axes": [1, 3]}],
    ):
        both_passes(device, (8, 12, 12, 24), layers)
    images = np.zeros((2, 3, 9, 9), np.float32)
    functional.max_pool2d(images, 2, return_indices=True, device=device)


def cpu_only_kernels(device):
    """Winograd's methods, depthwise layers by lines, a formula that takes sums, and the fused loader."""
    window = {"type": "conv", "n_kernels": 16, "kx": 3, "ky": 3}
    layers = [
        window | {"algorithm": "winograd"},
        window | {"algorithm": "overlap"},
        window | {"groups": 16, "padding": 1},
        window | {"kx": 1, "ky": 1},
        {"type": "activation_gelu"},
        {"type": "global_avg_pooling"},
        HEAD,
    ]
    train(device, layers, photos(16, 16), loader={"pipeline": ["random_horizontal_flip"]})


def benchmark_probes(device):
    """The kernels that measure a device's peak lie outside ``ocl``, so they are built like a user's."""
    (unit := machine.probe(device)).run()
    unit.copier(1 << 16)()


def float16_convolutions(device):
    window = {"type": "conv", "n_kernels": 32, "kx": 3, "ky": 3, "padding": 1, "input_precision": "float16"}
    both_passes(device, (8, 16, 16, 32), [window, window | {"groups": 32}])


def float64_training(device):
    if device.has_float64:
        root.common.engine.precision_type = "double"
        train(device, blocks.small_net((16, 16, 3)), photos(16, 16), gd_config=ADAM)


def device_check_in_float64(device):
    for shape, layers in families.NETS.values() if device.has_float64 else ():
        both_passes(device, shape, layers, np.float64)


def with_sizes_compiled_in(device, choice):
    root.common.engine.specialise = choice
    for workload in (device_check, tasks, signals, rarer_layers):
        workload(device)


def benchmark_net(device, name):
    shape, batch, layers = NETS[name]
    train(device, layers, np.zeros((2 * batch, *shape), np.uint8))


@functools.cache
def imported(name):
    import torch

    return veles_lite.import_model(real_module(name), torch.zeros(1, 3, 224, 224))


def real_net(device, name):
    train(device, imported(name), photos(32, 224), np.arange(32) % 8, gd_config=ADAM)


#: Between them they reach every kernel of the gpu profile.
USUAL = (
    device_check,
    resnet18,
    tasks,
    signals,
    rarer_layers,
    benchmark_probes,
    float16_convolutions,
    float64_training,
)
REAL = (resnet18, lstm, *(functools.partial(real_net, name=name) for name in REAL_NETS))
ALL = (
    *dict.fromkeys((*USUAL, *REAL)),
    device_check_in_float64,
    *(functools.partial(with_sizes_compiled_in, choice=choice) for choice in ("always", "never")),
    *(functools.partial(benchmark_net, name=name) for name in NETS),
)
