"""Two and three processes under mpiexec train as one does."""

import functools
import json
import os

import numpy as np
import pytest

from tests.distributed import cases
from tests.distributed.launching import launch
from veles_lite.distributed import Team

TOLERANCES = {"float32": 1e-3, "float64": 1e-8}


@functools.cache
def train_alone(name):
    with Team() as team:
        return cases.train(team, *cases.CASES[name])


def numbers_in(results):
    test = {key: results[key] for key in ("test_loss", "test_accuracy", "best_epoch", "threshold")}
    rows = [*results["epochs"], *(epoch["validation_metrics"] or {} for epoch in results["epochs"])]
    items = (item for row in (*rows, test, results["test_metrics"]) for item in row.items())
    return [value for key, value in items if isinstance(value, int | float) and key != "train_seconds"]


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request, tmp_path_factory):
    """Train all cases under mpiexec, and return the results of each process."""
    for name in cases.CASES:  # This also fills the kernel cache, once for all processes.
        train_alone(name)
    folder = tmp_path_factory.mktemp("ranks")
    done = launch(request.param, "-m", "tests.distributed.cases", folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(request.param)]


@pytest.mark.parametrize("name", cases.CASES)
def test_all_follow_the_single_process_and_end_identical(ranks, name):
    expected, first, tolerance = train_alone(name), ranks[0][name], TOLERANCES[cases.CASES[name][1]]
    assert len(expected["losses"]) >= 20
    np.testing.assert_allclose(first["losses"], expected["losses"], rtol=tolerance)
    np.testing.assert_allclose(first["values"], expected["values"], rtol=tolerance, atol=tolerance / 10)
    assert numbers_in(first["results"]) == pytest.approx(numbers_in(expected["results"]), rel=tolerance)
    for other in ranks[1:]:
        assert (other[name]["digest"], other[name]["losses"]) == (first["digest"], first["losses"])


def test_a_sum_starts_before_the_backward_pass_has_ended(ranks):
    assert ranks[0]["order"]["events"] == ["gd_softmax_2", 8 * 3 + 3, "gd_all2all_tanh_1", 6 * 8 + 8]
    assert ranks[0]["random_ocl_32"]["buckets"] > 1 and train_alone("random_ocl_32")["buckets"] == 0


def test_a_copy_of_the_workflow_trains_on_its_own(ranks):
    assert ranks[0]["order"]["epochs_of_copy"] == 1


def test_a_unit_that_learns_from_its_share_alone_stops_the_run_at_once(ranks):
    for found in (rank["silent_unit"] for rank in ranks):
        assert "'centre' of Centre differs" in found["message"] and "arrays_to_sum" in found["message"]
        assert found["steps"] == 3  # It first differs after two steps.


def test_processes_that_were_set_up_differently_are_refused(ranks):
    for rank in ranks:
        assert "random seed: rank 0 has 0, and rank 1 1" in rank["own_seeds"]["message"]
        assert "rank 0 has [[11, 12, 40]], and rank 1 [[11, 12, 41]]" in rank["own_data"]["message"]


def test_cores_are_shared_out(ranks):
    hosts, each = [rank["host"] for rank in ranks], len(os.sched_getaffinity(0)) // len(ranks)
    for host in hosts:
        assert host["workers"] == max(each, 1) and max(host["blas"], default=1) <= max(each, 1)
    if each:
        taken = [core for host in hosts for core in host["cores"]]
        assert len(taken) == len(set(taken)) == each * len(ranks)
