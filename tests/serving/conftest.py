import contextlib
import functools

import numpy as np
import pytest

from benchmarks.server import serving
from tests.support import device_for
from tests.tasks.folders import write_masks, write_table
from veles_lite import load_model, prng, save_model
from veles_lite.znicz.standard_workflow import StandardWorkflow

LEARNING = {"learning_rate": 0.1, "gradient_moment": 0.9}
SOFTMAX = [{"type": "softmax", "<-": LEARNING}]


def dense(outputs):
    return [{"type": "all2all", "->": {"output_sample_shape": outputs}, "<-": {"learning_rate": 0.01}}]


def write_offers(path, has_header):
    header = "size,<b>town</b>,price\n" if has_header else ""
    rows = [f"{n / 4},{['Köln', '<script>'][n % 2]},{10.5 * n + 100 * (n % 2)}\n" for n in range(60)]
    path.write_text(header + "".join(rows), encoding="utf-8")


def train(kind, folder):
    data, settings = folder / "data.csv", {}
    if kind == "images":  # It learns from a table of paths, yet a request must not be able to name a path.
        write_table(
            data, {"label": lambda red, _: "<script>document.title='run'</script>" if red else "blue"}
        )
        layers, loss = SOFTMAX, "softmax"
    elif kind == "tags":
        write_table(data, {"red": lambda red, _: int(red), "blue": lambda _, blue: int(blue)})
        layers, loss = dense(2), "binary"
    elif kind == "masks":
        write_masks(data := folder, "three greys", 24)
        layers, loss = [{"type": "conv", "->": {"n_kernels": 3, "kx": 1, "ky": 1}, "<-": LEARNING}], "pixels"
    else:
        write_offers(data, has_header=kind != "headless")
        layers, loss, settings = dense(1), "mse", {"header": kind != "headless"}
    prng.seed(0)
    workflow = StandardWorkflow(
        layers=layers,
        loss_function=loss,
        loader_name="file",
        loader_config={"data_path": data, "minibatch_size": 8, **settings},
        decision_config={"max_epochs": 20},
    )
    workflow.initialize(device=device_for("numpy"))
    workflow.run()
    save_model(workflow, folder / "net.safetensors")
    return folder / "net.safetensors"


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Gives the file of a small model: "images", "tags", "masks", "table" or "headless"."""
    return functools.cache(lambda kind: train(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="module")
def served(trained):
    """Gives a server of such a model, and the model. At the end, no server's log may hold a traceback."""
    servers = []

    @functools.cache
    def start(kind):
        servers.append(
            stack.enter_context(
                serving(trained(kind), "-a", "numpy", "--max-body-mb", 1, "--max-samples", 100)
            )
        )
        return servers[-1], load_model(trained(kind), device="numpy")

    with contextlib.ExitStack() as stack:
        yield start
        assert not [log for server in servers if "Traceback" in (log := server.log.read_text())]


@pytest.fixture
def pixels(rng):
    return rng.integers(0, 256, (5, 8, 8, 3), np.uint8)
