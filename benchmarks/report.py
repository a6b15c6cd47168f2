"""Writing a run's report, against logging its curves, examples and confusion matrix for TensorBoard.

The two write different files, so there are no numbers to compare.
"""

import tempfile
from collections.abc import Iterator

import numpy as np
from tensorboardX import SummaryWriter

from benchmarks.timing import Row, Work, compare
from veles_lite.backends import OpenCLDevice
from veles_lite.loader import VALID
from veles_lite.report import Reporter
from veles_lite.znicz.blocks import small_net
from veles_lite.znicz.standard_workflow import StandardWorkflow

_EXAMPLES = 24


def rows(device: OpenCLDevice) -> Iterator[Row]:
    random = np.random.default_rng(0)
    images, labels = random.integers(0, 256, (1000, 16, 16, 3), np.uint8), random.integers(0, 10, 1000)
    for epochs in (2, 50):
        workflow = StandardWorkflow(
            layers=[*small_net(images.shape[1:]), {"type": "softmax"}],
            loader_name="arrays",
            loader_config={"arrays": {"x_train": images, "y_train": labels}, "minibatch_size": 32},
            decision_config={"max_epochs": epochs},
        )
        with tempfile.TemporaryDirectory() as folder:
            reporter = Reporter(workflow, folder=folder)
            workflow.initialize(device=device)
            workflow.run()
            peer = Work(lambda run=workflow, to=folder: _log(run, images[:_EXAMPLES], to))
            yield compare(
                f"The report of {epochs} epochs", Work(reporter.write), {"tensorboardX": peer}, rounds=5
            )


def _log(workflow: StandardWorkflow, examples: np.ndarray, folder: str) -> None:
    with SummaryWriter(folder) as writer:
        for step, loss in enumerate(workflow.evaluator.step_losses):
            writer.add_scalar("loss", loss, step)
        for epoch in workflow.decision.history:
            for name in ("train_loss", "train_accuracy", "validation_loss", "validation_accuracy"):
                writer.add_scalar(name, epoch[name], epoch["epoch"])
        confusion = workflow.decision.scores[VALID].confusion_matrix
        writer.add_image("confusion", confusion / confusion.max(), dataformats="HW")
        writer.add_images("examples", examples, dataformats="NHWC")
