"""The parts of distributed training that one process can test: the launcher, cores, buckets and wiring."""

from types import SimpleNamespace

import numpy as np
import pytest
from zope.interface import implementer

from tests.training.nets import workflow_of
from tests.training.test_hand_linked import by_hand
from veles_lite.backends import NumpyDevice
from veles_lite.distributable import IDistributable, Peers, TriviallyDistributable
from veles_lite.distributed.buckets import BUCKET_BYTES, Bucket, Summand, fill_buckets
from veles_lite.distributed.launcher import launch
from veles_lite.distributed.placement import Binding, core_share_of, device_spec
from veles_lite.distributed.replicas import replicated_arrays
from veles_lite.distributed.wiring import connect, prepare
from veles_lite.dummy import DummyWorkflow
from veles_lite.error import GraphError
from veles_lite.loader import ArrayLoader
from veles_lite.memory import Array
from veles_lite.opencl import discovery
from veles_lite.units import TrivialUnit
from veles_lite.znicz.gd_pooling import GDMaxPooling
from veles_lite.znicz.pooling import MaxPooling

SRUN = "SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=5 SLURM_LOCALID=1"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (1, 0, 0)),
        ("PMI_SIZE=4 PMI_RANK=3 MPI_LOCALRANKID=1", (4, 3, 1)),
        ("OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_LOCAL_RANK=0", (4, 2, 0)),
        (SRUN, (8, 5, 1)),
        (f"{SRUN} PMI_SIZE=32 PMI_RANK=20 MPI_LOCALRANKID=0", (32, 20, 0)),
        ("SLURM_NTASKS=8 SLURM_PROCID=0", (1, 0, 0)),  # A batch script, without srun.
        (f"{SRUN} VELES_LITE_MPI=0", (1, 0, 0)),
        ("PMI_SIZE=many PMI_RANK=", (1, 0, 0)),
    ],
)
def test_the_launcher_is_found_in_the_environment(variables, expected, monkeypatch):
    monkeypatch.setattr("os.environ", dict(word.split("=") for word in variables.split()))
    assert launch() == expected


def shares(*hosts_and_cores):
    bindings = [Binding(host, tuple(cores)) for host, cores in hosts_and_cores]
    return [core_share_of(bindings, rank) for rank in range(len(bindings))]


def test_each_host_s_cores_are_split_evenly():
    assert shares(("a", range(8)), ("b", range(2)), ("a", range(8)), ("a", range(8))) == [
        (0, (0, 1), 2, False),
        (0, (0, 1), 2, False),
        (1, (2, 3), 2, False),
        (2, (4, 5), 2, False),
    ]


def test_the_launcher_s_binding_is_kept():
    assert [share.cores for share in shares(("a", [0, 1]), ("a", [2, 3]))] == [(0, 1), (2, 3)]


def test_more_processes_than_cores_get_one_thread_each():
    assert [share[1:] for share in shares(*[("a", [0, 1])] * 3)] == [((0, 1), 1, True)] * 3


def test_processes_take_the_working_gpus_of_one_model_in_turn(monkeypatch):
    def found(spec, name, kind="GPU", fault=None):
        return SimpleNamespace(
            spec=spec, name=name, kind=kind, runtime="", is_emulated=False, fault=lambda: fault
        )

    cards = [found("0:0", "big"), found("0:1", "big", fault="broken"), found("0:2", "big")]
    others = [found("1:0", "built in"), found("2:0", "processor", "CPU")]
    monkeypatch.setattr(discovery, "candidates", lambda: cards + others)
    assert [device_spec(None, rank) for rank in range(3)] == ["0:0", "0:2", "0:0"]
    assert [device_spec("0:2, 1:0", rank) for rank in range(3)] == ["0:2", "1:0", "0:2"]
    monkeypatch.setattr(discovery, "candidates", lambda: others[1:])
    assert device_spec(None, 1) is None


def test_a_bucket_closes_when_full_or_at_another_type_and_keeps_a_layer_whole():
    def summand(unit, share, dtype=np.float32):
        return Summand(unit, Array(np.zeros(int(share * BUCKET_BYTES / 4), dtype)))

    summands = [
        summand("a", 0.5),
        summand("b", 0.6),
        summand("b", 0.01),
        summand("c", 0.1),
        summand("d", 0.1, np.float64),
    ]
    assert ["".join(unit for unit, _ in bucket) for bucket in fill_buckets(summands)] == ["abb", "c", "d"]


def test_an_array_as_long_as_the_batch_is_compared_only_if_it_is_declared():
    class Learner(TrivialUnit):
        STATE = ("declared",)

    workflow = workflow_of(batch=16)
    learner = workflow.link_after_step(Learner(workflow))
    learner.declared, learner.per_sample, learner.guessed = np.zeros(16), np.zeros(16), np.zeros(5)
    workflow.initialize(device=NumpyDevice())
    compared = [name for unit, name, _ in replicated_arrays(workflow) if unit is learner]
    assert compared == ["declared", "guessed"]


@implementer(IDistributable)
class Adder(TrivialUnit):
    def __init__(self, workflow, name, total):
        super().__init__(workflow, name=name)
        self.total_ = total

    def arrays_to_sum(self):
        return [self.total_]


@pytest.fixture
def without_mpi(monkeypatch):
    monkeypatch.setattr("veles_lite.distributed.wiring.synchronize", lambda workflow: None)


def writers_of_sums(workflow, array):
    """Connect the workflow, and return the names of the units after which `array`'s memory is summed."""
    connect(workflow)
    summands = (summand for unit in workflow.walk() if isinstance(unit, Bucket) for summand in unit.summands)
    return [summand.writer.name for summand in summands if summand.array.root is array]


@pytest.mark.parametrize("through_view", [False, True])
def test_an_array_that_would_be_summed_twice_is_refused(through_view, without_mpi):
    workflow, total = workflow_of(), Array(np.zeros(6))
    workflow.link_after_step(Adder(workflow, "first", total))
    workflow.link_after_step(Adder(workflow, "second", total.view((2, 3)) if through_view else total))
    workflow.initialize(device=NumpyDevice())
    with pytest.raises(GraphError, match=r"'first' and .*'second' return the same memory"):
        connect(workflow)
    assert not any(isinstance(unit, Bucket) for unit in workflow)


def test_separate_parts_of_one_array_are_each_summed(without_mpi):
    workflow, total = workflow_of(), Array(np.zeros(512))
    workflow.link_after_step(Adder(workflow, "first", total.view((256,))))
    workflow.link_after_step(Adder(workflow, "second", total.view((256,), offset=256)))
    workflow.initialize(device=NumpyDevice())
    assert writers_of_sums(workflow, total) == ["first", "second"]


def test_an_array_that_consecutive_gradient_units_share_is_summed_once(without_mpi):
    workflow, total = workflow_of(), Array(np.zeros(6))
    workflow.initialize(device=NumpyDevice())
    for gd in workflow.gds:
        gd.arrays_to_sum = lambda: [total]
    assert writers_of_sums(workflow, total) == [workflow.gds[0].name]


def test_an_updater_sums_a_shared_array_once():
    class Twins(Peers):
        size = 2

        def sum(self, values):
            values *= 2

    workflow, total = workflow_of(), Array(np.ones(6))
    workflow.initialize(device=NumpyDevice())
    workflow.peers = Twins()
    for gd in workflow.gds:
        gd.arrays_to_sum = lambda: [total]
    workflow.updater.run()
    assert total.mem.tolist() == [2] * 6


def test_pooling_exchanges_nothing():
    for unit in (MaxPooling(None, kx=2, ky=2), GDMaxPooling(None)):
        assert isinstance(unit, TriviallyDistributable) and IDistributable.providedBy(unit)
        assert unit.arrays_to_sum() == []


def test_a_workflow_without_a_loader_is_refused():
    with pytest.raises(GraphError, match="no Loader"):
        prepare(DummyWorkflow())


def test_a_unit_that_could_follow_either_of_two_loaders_is_refused():
    workflow = by_hand()
    ArrayLoader(workflow, arrays={"x_train": np.zeros((4, 2)), "y_train": np.arange(4)})
    with pytest.raises(GraphError, match=r"softmax_2.*several loaders.*'batch_offset', 'minibatch_start'"):
        prepare(workflow)


def test_a_loss_of_the_user_s_must_say_that_it_knows_of_shares():
    class Loss(TrivialUnit):
        err_output = Array()

    class AwareLoss(Loss, TriviallyDistributable):
        pass

    workflow = workflow_of()
    workflow.gds[-1].link_attrs(AwareLoss(workflow), "err_output")
    prepare(workflow)
    workflow.gds[-1].link_attrs(Loss(workflow), "err_output")
    with pytest.raises(GraphError, match="total_minibatch_size"):
        prepare(workflow)
