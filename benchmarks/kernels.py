"""Where the time of a real net's training step goes, by kernel and by unit, and whether Python keeps up."""

import argparse
import collections

import torch

import veles_lite
from benchmarks.nets import REAL_CLASSES, Net, Trainer, real_module
from veles_lite.backends import OpenCLDevice
from veles_lite.profiler import Profiler

_SECONDS, _UNITS_SHOWN = 1.0, 20


def show_profile(name: str, batch: int, device: OpenCLDevice) -> None:
    net = veles_lite.import_model(real_module(name), torch.zeros(1, 3, 224, 224))
    trainer = Trainer(Net((224, 224, 3), batch, net), device, REAL_CLASSES, 0)
    trainer.work.seconds(1)
    steps = max(2, round(_SECONDS / trainer.work.seconds(1)))
    step_seconds, launches = trainer.work.seconds(steps), []
    device.on_launch = lambda kernel, event: launches.append((kernel.name, event))
    with Profiler(trainer.workflow) as profiler:
        trainer.work.seconds(steps)
    device.on_launch = None
    seconds, counts = collections.Counter(), collections.Counter()
    for kernel, event in launches:
        seconds[kernel] += (event.profile.end - event.profile.start) * device.tick_nanoseconds / 1e9 / steps
        counts[kernel] += 1 / steps
    print(
        f"\n{name}, batch {batch}: a step takes {step_seconds * 1e3:.1f} ms, and its {counts.total():.0f} "
        f"launches keep the device busy for {seconds.total() * 1e3:.1f} ms.\n"
    )
    print(f"{'Kernel':<24}{'Launches':>9}{'ms':>10}{'Share':>8}")
    for kernel, own in seconds.most_common():
        print(f"{kernel:<24}{counts[kernel]:>9.0f}{own * 1e3:>10.3f}{own / seconds.total():>8.1%}")
    print("", *profiler.table().splitlines()[: 1 + _UNITS_SHOWN], sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("models", nargs="+", help="by their names in torchvision or timm")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("-d", "--device", metavar="PLATFORM:DEVICE")
    arguments = parser.parse_args()
    for model in arguments.models:
        show_profile(model, arguments.batch, OpenCLDevice(arguments.device, profiling=True))
