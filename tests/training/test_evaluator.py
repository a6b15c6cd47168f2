"""The evaluators against plain loops. These tests launch every kernel of evaluator.cl."""

import numpy as np
import pytest

from tests.support import assert_close, poison
from veles_lite.distributable import Peers
from veles_lite.dummy import DummyWorkflow
from veles_lite.error import BadFormatError, UserError
from veles_lite.loader import Normalize
from veles_lite.memory import Array
from veles_lite.znicz.evaluator import DivergenceError, EvaluatorMSE, EvaluatorSoftmax


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def softmax_evaluator(device, logits, labels, with_logits=True, peers=None, **settings):
    evaluator = EvaluatorSoftmax(DummyWorkflow(), **settings)
    evaluator.workflow.peers = peers
    evaluator.output = Array(np.exp(log_softmax(logits)).astype(logits.dtype))
    evaluator.max_idx = Array(logits.argmax(axis=1).astype(np.int32))
    evaluator.labels = Array(np.array(labels, np.int32))
    if with_logits:
        evaluator.logits = Array(logits.copy())
    evaluator.initialize(device=device)
    poison(evaluator.err_output)
    return evaluator


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("with_logits", [True, False])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_softmax_counts_only_labelled_rows_of_the_batch(device, rng, dtype, with_logits, smoothing):
    logits, labels = rng.standard_normal((7, 5)).astype(dtype), [4, 0, -1, 2, 2, 1, 3]
    logits[6] = np.nan
    evaluator = softmax_evaluator(device, logits, labels, with_logits, label_smoothing=smoothing)
    evaluator.batch_size, evaluator.total_batch_size = 5, 10
    errors, confusion, loss = np.zeros((7, 5)), np.zeros((5, 5), int), 0
    for row in (0, 1, 3, 4):
        wanted, log_p = np.eye(5)[labels[row]] * (1 - smoothing) + smoothing / 5, log_softmax(logits)[row]
        errors[row], loss = (np.exp(log_p) - wanted) / 10, loss - wanted @ log_p / 4
        confusion[labels[row], log_p.argmax()] += 2
    evaluator.run()
    evaluator.run()
    assert_close(evaluator.err_output, errors)
    score = evaluator.take_score()
    assert (score.samples, score.accuracy) == (8, np.trace(confusion) / 8)
    assert np.array_equal(score.confusion_matrix, confusion)
    assert_close(np.array([score.loss, *evaluator.step_losses], dtype), [loss] * 3)
    assert evaluator.take_score().samples == 0


def test_loss_from_logits_is_exact_where_the_probability_underflows(device):
    evaluator = softmax_evaluator(device, np.float32([[0, 500]]), [0])
    evaluator.run()
    assert evaluator.take_score().loss == 500


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("shape", "root"), [((1,), False), ((5, 7), False), ((32,), True)])
def test_mse(device, rng, dtype, shape, root):
    output, target = rng.standard_normal((2, 4, *shape)).astype(dtype)
    output[3] = np.nan
    evaluator = EvaluatorMSE(DummyWorkflow(), root=root)
    evaluator.output, evaluator.target, evaluator.batch_size = Array(output.copy()), Array(target.copy()), 3
    units = rng.uniform(1, 9, shape[-1]) if len(shape) > 1 else 1
    evaluator.normalizer = Normalize(0, units) if len(shape) > 1 else None
    evaluator.initialize(device=device)
    poison(evaluator.err_output)
    evaluator.run()
    errors = np.nan_to_num(output - target)
    assert_close(evaluator.err_output, errors / 3)
    score, means = evaluator.take_score(), [((row * units) ** 2).mean() for row in errors[:3]]
    assert (score.samples, score.accuracy) == (3, None)
    assert_close(dtype(score.loss), np.mean(np.sqrt(means) if root else means))


@pytest.mark.parametrize("with_logits", [True, False])
def test_nan_is_reported_soon_and_with_its_step(device, with_logits):
    evaluator = softmax_evaluator(device, np.float32([[0, 1]]), [0], with_logits)
    with pytest.raises(DivergenceError, match="NaN at training step 4,") as caught:
        for step in range(1, 129):
            if step == 4:
                poison(evaluator.output, evaluator.logits, evaluator.max_idx)
            evaluator.run()
    assert isinstance(caught.value, UserError)


def test_steps_do_not_wait_for_the_device(device):
    evaluator = softmax_evaluator(device, np.float32([[0, 0]]), [0])
    for _ in range(7):
        evaluator.run()
    assert evaluator.running_loss is None
    for _ in range(200):
        evaluator.run()
    assert evaluator.running_loss == pytest.approx(np.log(2))
    assert evaluator.take_score().samples == 207


def test_scores_cover_all_peers_even_with_an_empty_share(device):
    other = softmax_evaluator(device, np.float32([[0, 1], [1, 0]]), [1, 1])
    other.run()

    class Pair(Peers):
        size = 2

        def gather(self, value):
            return [np.array(other.records_)[:1], value]

    evaluator = softmax_evaluator(device, np.float32([[0, 9], [9, 0]]), [0, 1], peers=Pair())
    evaluator.batch_size, evaluator.total_batch_size = 0, 2
    evaluator.run()
    assert not np.any(evaluator.err_output)
    assert evaluator.take_score() == other.take_score()


def test_label_beyond_the_outputs_is_named(device):
    evaluator = softmax_evaluator(device, np.float32([[0, 1]]), [7])
    evaluator.run()
    with pytest.raises(BadFormatError, match="label 7, but the net has only 2"):
        evaluator.take_score()


def test_mismatched_target_is_refused(device):
    evaluator = EvaluatorMSE(DummyWorkflow())
    evaluator.output, evaluator.target = Array(np.zeros((2, 3))), Array(np.zeros((2, 4)))
    with pytest.raises(BadFormatError, match=r"\(2, 4\).*\(2, 3\)"):
        evaluator.initialize(device=device)
