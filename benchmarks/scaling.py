"""``python -m benchmarks.scaling``: how much of each added process's speed training gets.

It starts mpiexec itself. The first process also trains alone, on the same cores, while the others sleep.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.nets import NETS, Net, Trainer
from veles_lite.backends import Device
from veles_lite.distributed import Team
from veles_lite.distributed.launcher import launch
from veles_lite.support.arithmetic import ceil_div

_ROUND_SECONDS = 0.3
_SETTLE_SECONDS = 0.05  # This pause lets the idle processes stop spinning.


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("-n", "--ranks", type=int, default=2, help="how many processes (default: 2)")
    parser.add_argument("--nets", nargs="+", choices=NETS, default=["vgg6"])
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if arguments.ranks < 2 or arguments.rounds < 2:
        parser.error("--ranks and --rounds must be 2 or more")
    if launch().size == 1:
        mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
        command = [mpiexec, "-n", str(arguments.ranks), sys.executable, "-m", "benchmarks.scaling"]
        if "PMI_SIZE" in os.environ or os.environ.get("VELES_LITE_MPI") == "0":
            parser.error("run it without a launcher, and without VELES_LITE_MPI=0")
        sys.exit(subprocess.run([*command, *sys.argv[1:]]).returncode)
    with Team() as team:
        device = team.select_device("ocl")
        if team.rank == 0:
            print(f"{team.size} processes against 1, each on {device}, compute units: {device.cores}")
        for name in arguments.nets:
            _measure(team, device, name, arguments.rounds)


def _measure(team: Team, device: Device, name: str, rounds: int) -> None:
    net = NETS[name]
    alone, trainers = Trainer(net, device), {}
    # Processes that exchange nothing show what the machine allows: its cores share caches, memory and power.
    for batch in (net.batch, team.size * net.batch):
        trainers[batch, "together"] = _shared(team, device, net._replace(batch=batch))
        trainers[batch, "exchanging nothing"] = Trainer(
            net._replace(batch=ceil_div(batch, team.size)), device
        )
    for trainer in (alone, *trainers.values()):
        trainer.work.seconds(3)
    steps = team.peers.gather(max(2, round(_ROUND_SECONDS / alone.work.seconds(2))))[0]
    single: list[float] = []
    times: dict[tuple[int, str], list[float]] = {key: [] for key in trainers}
    for _ in range(rounds):
        if team.rank == 0:
            time.sleep(_SETTLE_SECONDS)
            single.append(alone.work.seconds(steps))
        team.peers.gather(None)
        for key, trainer in trainers.items():
            times[key].append(max(team.peers.gather(trainer.work.seconds(steps))))
    if team.rank != 0:
        return
    size = sum(array.nbytes for gd in alone.workflow.gds for array in gd.arrays_to_sum())
    milliseconds = statistics.median(single) * 1e3
    print(f"{name}, {size / 1e6:.2f} MB of gradients: {milliseconds:.1f} ms alone, minibatch {net.batch}")
    for (batch, how), seconds in times.items():
        work = batch / net.batch / team.size
        efficiencies = [work * one / all_ for one, all_ in zip(single, seconds, strict=True)]
        low, middle, high = statistics.quantiles(efficiencies)
        print(
            f"  minibatch {batch}, {how}: {statistics.median(seconds) * 1e3:.1f} ms, "
            f"efficiency {middle:.0%} (quartiles {low:.0%} and {high:.0%})",
            flush=True,
        )


def _shared(team: Team, device: Device, net: Net) -> Trainer:
    trainer = Trainer(net, device)
    team.initialize(trainer.workflow, device)
    assert len(trainer.workflow.loader.minibatch_data) == ceil_div(net.batch, team.size)
    return trainer


if __name__ == "__main__":
    main()
