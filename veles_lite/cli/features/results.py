"""What a run came to: ``results.json`` in its folder, ``--result-file``, and the closing line."""

import argparse
import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from veles_lite.cli.features import Feature
from veles_lite.cli.run_folder import RESULTS
from veles_lite.error import ConfigError
from veles_lite.support.files import write_json

_REMEDIES = {
    "max_epochs": "raise --epochs",
    "fail_iterations": "give the workflow's decision_config a larger fail_iterations, or None",
}


class Results(Feature):
    ORDER = 80

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--result-file", type=Path, metavar="FILE", help="write the results there, as JSON"
        )

    def configured(self) -> None:
        if self.arguments.result_file is not None:  # Found out now, and not after hours of training.
            path = Path(self.arguments.result_file).absolute()
            folder = next(parent for parent in path.parents if parent.exists())
            if path.is_dir() or not (
                folder.is_dir() and os.access(path if path.exists() else folder, os.W_OK)
            ):
                raise ConfigError(f"--result-file cannot write a file at {self.arguments.result_file}.")

    def choose_device(self) -> None:
        if self.arguments.result_file is not None:  # By now all units are there, with the paths they read.
            self.job.check_output("--result-file", self.arguments.result_file)

    @contextlib.contextmanager
    def around_run(self) -> Iterator[None]:
        if self.job.is_leader:
            self._file = self.job.folder / RESULTS  # This makes the folder, which may fail too.
        yield

    def finished(self) -> None:
        if not self.job.is_leader:
            return
        results = self.job.results
        if self.job.decision is not None and not self.arguments.test:
            self._tell_why_it_stopped(self.job.decision)
        if results.get("threshold") is not None:
            self.job.say(f"A probability of {results['threshold']:.4g} or more means yes.")
        if results.get("test_loss") is not None:
            accuracy, best = results.get("test_accuracy"), results.get("best_epoch")
            figure = f"loss: {results['test_loss']:.6g}" if accuracy is None else f"accuracy: {accuracy:.2%}"
            weights = f", with the weights of epoch {best}" if best else ""
            self._tell_metrics(results)
            line = f"Test {figure} on {results['samples']['test']:,} samples{weights}"
            self.job.say(line) if self.job.is_part else print(line, flush=True)
        write_json(self._file, results, follows_link=False)
        self.job.say(f"The run's files are in {self.job.folder}.")
        if self.arguments.result_file is not None:
            write_json(Path(self.arguments.result_file), results)

    def _tell_metrics(self, results: Mapping[str, Any]) -> None:
        from veles_lite.cli.figures import in_a_table, of_test

        if results.get("test_metrics"):
            self.job.say(
                in_a_table("On the test set", {"This net": of_test(results)}, results["test_baseline"])
            )

    def _tell_why_it_stopped(self, decision: Any) -> None:
        reasons = decision.reasons_to_stop() or {"workflow": "the workflow ended before its decision did"}
        self.job.results["stopped_by"] = next(iter(reasons))
        self.job.say(f"Training stopped after epoch {len(decision.history):,}: {_in_words(reasons)}")


def _in_words(reasons: Mapping[str, str]) -> str:
    """What has ended training, and how to train on."""
    remedies = " and ".join(_REMEDIES[setting] for setting in reasons if setting in _REMEDIES)
    return f"{'; '.join(reasons.values())}." + (f" To train on, {remedies}." if remedies else "")
