"""The progress bar, and a line for each epoch."""

import contextlib
from collections.abc import Iterator
from typing import Any

from veles_lite.cli.features import Feature
from veles_lite.cli.terminal import ProgressBar


class Progress(Feature):
    ORDER = 70
    _has_told_baseline = False

    def built(self) -> None:
        self._loader, self._decision = self.job.loader, self.job.decision
        self._bar = ProgressBar("samples")
        self._pass: tuple[int, int] | None = None
        self._steps = self._epochs_told = 0
        self.job.after_step(self._step, "progress")

    @contextlib.contextmanager
    def around_run(self) -> Iterator[None]:
        self._epochs_told = len(self._history)
        with contextlib.closing(self._bar):
            yield
        self._tell_epochs()

    @property
    def _history(self) -> list[dict[str, Any]]:
        return [] if self._decision is None else self._decision.history

    @property
    def _max_epochs(self) -> int | None:
        return None if self._decision is None else self._decision.max_epochs

    def _step(self) -> None:
        loader = self._loader
        if loader is not None and self.job.shows_progress:
            self._steps += 1  # The first two may wait for the compiler, and say nothing of the speed.
            if self._steps <= 2 or self._pass != (loader.epoch_number, loader.minibatch_class):
                self._begin_pass()
            self._bar.update(loader.minibatch_offset, self._samples_after)
        if len(self._history) > self._epochs_told:
            self._tell_epochs()

    def _begin_pass(self) -> None:
        from veles_lite.loader import TEST, TRAIN

        epoch, kind = self._pass = self._loader.epoch_number, self._loader.minibatch_class
        length = self._loader.class_lengths[kind]
        title = "Test" if kind == TEST else self._name(epoch) + ("" if kind == TRAIN else ", validation")
        self._samples_after = length * max((self._max_epochs or 0) - epoch, 0) if kind == TRAIN else 0
        self._bar.start(title, length, self._loader.minibatch_offset)

    def _name(self, epoch: int) -> str:
        return f"Epoch {epoch}/{self._max_epochs}" if self._max_epochs else f"Epoch {epoch}"

    def _tell_epochs(self) -> None:
        from veles_lite.cli.figures import in_a_line

        for epoch in self._history[self._epochs_told :]:
            self._tell_baseline()
            parts = [self._name(epoch["epoch"]), _score(epoch, "train"), _score(epoch, "validation")]
            parts.append(in_a_line(epoch.get("validation_metrics") or {}, self._decision.best_by))
            if seconds := epoch.get("train_seconds"):
                rate = f", {self._loader.class_lengths[-1] / seconds:,.0f} samples/s" if self._loader else ""
                parts.append(f"{seconds:.1f} s{rate}")
            self.job.say("  ".join(filter(None, parts)))
        self._epochs_told = len(self._history)

    def _tell_baseline(self) -> None:
        from veles_lite.cli.figures import in_a_line
        from veles_lite.loader import VALID
        from veles_lite.tasks.metrics import guess_in_words

        score = self._decision.scores[VALID]
        if not self._has_told_baseline and score is not None and score.baseline:
            figures = in_a_line(score.baseline, self._decision.best_by)
            self.job.say(f"On validation, {guess_in_words(score.baseline)} gives: {figures}.")
        self._has_told_baseline = True


def _score(epoch: dict[str, Any], part: str) -> str | None:
    loss, accuracy = epoch.get(f"{part}_loss"), epoch.get(f"{part}_accuracy")
    if loss is None:
        return None
    return f"{part} loss {loss:.6g}" if accuracy is None else f"{part} {accuracy:.2%} (loss {loss:.4f})"
