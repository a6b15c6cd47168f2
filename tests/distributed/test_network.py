"""Two ranks that have only TCP between them, each in a network namespace that the test makes."""

import re
import subprocess
import time
from pathlib import Path

import pytest

from tests.distributed.launching import launch
from tests.distributed.test_command_line import WORKFLOW, is_running, losses_in, single_process_losses  # noqa: F401
from tests.support import lacking, needs_program

UNSHARE = ["unshare", "--map-root-user", "--net", "--mount", "sh", Path(__file__).with_name("two_hosts.sh")]
ON_OWN_HOST = ["sh", "-c", 'exec ip netns exec "host$PMI_RANK" "$@"', "rank"]
ONLY_TCP = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "cable", "FI_PROVIDER": "tcp"}
SILENCE_SECONDS = 4
#: The ten seconds that the manual states, and time for a busy machine.
GRACE_SECONDS = 10 + 15


@pytest.fixture
def train(tmp_path):
    needs_program("ip")
    if (trial := subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)).returncode:
        lacking(f"network namespaces ({trial.stderr.strip()})")

    def run(*arguments):
        arguments = "-m", "veles_lite", WORKFLOW, "-a", "numpy", *arguments
        settings = ONLY_TCP | {"VELES_LITE_MPI_SILENCE": str(SILENCE_SECONDS)}
        return launch(
            2, *arguments, folder=tmp_path, launcher_prefix=UNSHARE, process_prefix=ON_OWN_HOST, **settings
        )

    return run


def test_a_busy_process_is_not_taken_for_lost(train, tmp_path, single_process_losses):  # noqa: F811
    done = train("root.troubled.trouble='dawdle'", "--out", "run")
    assert done.returncode == 0, done.stderr
    assert losses_in(tmp_path / "run") == pytest.approx(single_process_losses, rel=1e-8)


def test_a_cut_link_ends_both_and_the_run_resumes(train, tmp_path, single_process_losses):  # noqa: F811
    done = train("root.troubled.trouble='cut'", "--out", "run")
    deadline = float((tmp_path / "troubled_at").read_text()) + SILENCE_SECONDS + GRACE_SECONDS
    pids = list(tmp_path.glob("*.pid"))
    while any(is_running(file.stem) for file in pids) and time.time() < deadline:
        time.sleep(0.05)
    assert len(pids) == 2 and time.time() < deadline
    assert done.returncode != 0 and "Traceback" not in done.stderr
    reports = re.findall(
        rf"rank (\d) has not heard from rank (\d) for {SILENCE_SECONDS} seconds", done.stderr
    )
    assert sorted(reports) == [("0", "1"), ("1", "0")], done.stderr
    done = train("root.troubled.trouble=None", "-w", "run")
    assert done.returncode == 0 and "2 of its epochs" in done.stdout + done.stderr
    assert losses_in(tmp_path / "run") == pytest.approx(single_process_losses, rel=1e-8)
