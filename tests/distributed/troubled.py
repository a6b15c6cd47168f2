"""An ordinary workflow file, in which ``root.troubled.trouble`` makes rank 1 misbehave at the 17th step."""

import os
import signal
import subprocess
import time
from pathlib import Path

from tests.training.nets import Probe, blobs
from veles_lite.config import root
from veles_lite.error import ConfigError
from veles_lite.znicz.standard_workflow import StandardWorkflow

root.troubled.update({"trouble": None, "rate": 0.1, "hang": False})
root.common.engine.precision_type = "float64"
LAYERS = [
    {"type": "all2all", "output_sample_shape": 8},
    {"type": "batch_norm", "->": {"activation": "relu"}},
    {"type": "dropout", "->": {"dropout_ratio": 0.2}},
    {"type": "softmax"},
]


def refuse():
    raise ConfigError("This host lacks something.")


def run(load, main):
    print("A word from the workflow file.")
    workflow, _ = load(
        StandardWorkflow,
        layers=LAYERS,
        loader_name="arrays",
        loader_config={"arrays": blobs(train=45), "minibatch_size": 11},
        gd_config={"learning_rate": root.troubled.rate, "gradient_moment": 0.9},
        decision_config={"max_epochs": 4},
    )
    troubles = {
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "terminate": lambda: os.kill(os.getpid(), signal.SIGTERM),
        "raise": lambda: 1 / 0,
        "refuse": refuse,
        "stop": workflow.stop,
        "dawdle": lambda: time.sleep(7),
        "cut": lambda: subprocess.run(["ip", "-n", "host1", "link", "set", "cable", "down"], check=True),
    }

    def make_trouble():
        if root.troubled.trouble and workflow.loader.run_calls == 17:
            if workflow.peers.rank == 1:
                Path("troubled_at").write_text(str(time.time()))
                troubles[root.troubled.trouble]()
            elif root.troubled.hang:
                time.sleep(3600)

    workflow.link_after_step(Probe(workflow, make_trouble))
    Path(f"{os.getpid()}.pid").touch()
    main()
