"""What is said before a run begins: the device, the data, the layers, and why the start takes a while."""

import contextlib
import threading
from collections.abc import Iterator

from veles_lite.cli.features import Feature
from veles_lite.cli.features.data import opening_lines

_PATIENCE_SECONDS = 2.0
_MOST_LAYERS_SHOWN, _ROWS_AT_EACH_END = 60, 8


class Overview(Feature):
    ORDER = 60
    _has_warned = False

    def built(self) -> None:
        self._under_way = threading.Event()
        self.job.after_step(self._count_step, "overview")

    @contextlib.contextmanager
    def around_initialize(self) -> Iterator[None]:
        device = self.job.device
        assert device is not None
        self.job.say(f"Device: {device}, because {device.reason.rstrip('.')}.")
        with self._explaining_delay():
            yield

    def initialized(self) -> None:
        if (loader := self.job.loader) is not None:
            self.job.say("\n".join(opening_lines(loader)))
        if layers := self._layer_table():
            self.job.say(f"\n{layers}\n")

    def around_run(self) -> contextlib.AbstractContextManager[None]:
        # Some drivers finish compiling a kernel at its first launch.
        return contextlib.nullcontext() if self.job.loader is None else self._explaining_delay()

    def _layer_table(self) -> str | None:
        from veles_lite.znicz.training.live_net import all_layers_of

        net = all_layers_of(self.job.workflow)
        lines = str(net).split("\n")
        if len(net.nodes) > _MOST_LAYERS_SHOWN and self.arguments.dry_run is None:
            hidden = len(lines) - 2 * _ROWS_AT_EACH_END
            lines[_ROWS_AT_EACH_END:-_ROWS_AT_EACH_END] = [f"({hidden:,} more, which --dry-run exec lists)"]
        return "\n".join(lines) if net.nodes else None

    def _count_step(self) -> None:
        if self._steps < 2:  # A hand-wired loop reports a step before its backward pass.
            self._steps += 1
            if self._steps == 2 and self.job.device is not None:
                self.job.device.sync()
                self._under_way.set()

    @contextlib.contextmanager
    def _explaining_delay(self) -> Iterator[None]:
        self._steps = 0
        self._under_way.clear()
        watcher = threading.Thread(target=self._explain_delay, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            self._under_way.set()
            watcher.join()

    def _explain_delay(self) -> None:
        if self._has_warned or getattr(self.job.device, "backend", None) != "ocl":
            return
        loader = self.job.loader
        while loader is not None and not loader.is_initialized:  # The wait so far is for the data.
            if self._under_way.wait(0.1):
                return
        if not self._under_way.wait(_PATIENCE_SECONDS):
            self._has_warned = True
            self.job.say("Compiling kernels. They are cached, so the next run of this net starts sooner.")
