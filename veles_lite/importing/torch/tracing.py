"""Taking a module's programs, and leaving it as it was."""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import logging
import random
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.fx.config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves

from veles_lite.error import BadFormatError
from veles_lite.importing.builder.trials import FREE_BATCH
from veles_lite.support.text import first_line

#: The builder tells the batch by its size, so no other axis may be a multiple of that.
_BATCH_SIZES = (*FREE_BATCH, 37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89, 97)
_USUAL_MOMENTUM = 0.1


class Tracer:
    def __init__(self, module: Any, batches: Sequence[np.ndarray], keywords: Mapping[str, Any], label: str):
        self.module, self.label, self._keywords = module, label, dict(keywords)
        self._tensors = [*module.parameters(), *module.buffers()]
        if any(torch.nn.parameter.is_lazy(x) or x.is_meta for x in self._tensors):
            raise BadFormatError(f"{label} has parameters without values. Run it once, or load its weights.")
        self._samples = [torch.tensor(batch[:1].copy()) for batch in batches]
        floats = [x for x in self._tensors if x.is_floating_point()]
        self.dtype = floats[0].dtype if floats else torch.get_default_dtype()
        self._device = self._tensors[0].device if self._tensors else torch.device("cpu")
        self.input_names: list[str] = []
        #: Where the net will train otherwise than the module. Each follows the module's name.
        self.doubts: dict[str, None] = {}

    def doubt(self, text: str) -> None:
        self.doubts[text] = None

    def in_evaluation(self) -> dict[int, Any]:
        """Its programs for two sizes of the batch, by size."""
        programs: dict[int, Any] = {}
        taken: set[int] = set()
        for size in _BATCH_SIZES:
            if size in taken:
                continue
            program = self.program(size, training=False)
            lengths = {n for node in program.graph.nodes for n in _lengths(node.meta.get("val"))}
            taken |= {
                other for other in _BATCH_SIZES if other != size and any(n % other == 0 for n in lengths)
            }
            programs = {other: each for other, each in programs.items() if other not in taken} | {
                size: program
            }
            if len(programs) == len(FREE_BATCH):
                self.input_names = [x for x in program.graph_signature.user_inputs if isinstance(x, str)]
                del self.input_names[len(self._samples) :]
                return programs
        raise BadFormatError(
            f"{self.label} cannot be imported: its batch cannot be told from its other axes."
        )

    def program(self, batch_size: int, training: bool) -> Any:
        with self.borrowed(training), self.exporting(batch_size):
            program = torch.export.export(self.module, self._inputs(batch_size), self._keywords, strict=False)
        graphs = [part.graph for part in program.graph_module.modules() if hasattr(part, "graph")]
        for node in [node for graph in graphs for node in graph.nodes]:
            if node.op == "call_function" and "_assert" in str(node.target) and not node.users:
                node.graph.erase_node(node)
        return program

    def draws_in_training(self) -> bool:
        """Runs it once, which also shows what no program holds."""
        with self.borrowed(training=True), _quiet(), contextlib.suppress(Exception):
            before, in_python = torch.get_rng_state(), _other_generators()
            outputs = self.module(*self._inputs(2), **self._keywords)
            if in_python != _other_generators():
                self.doubt("draws random numbers in Python as it trains. The net follows evaluation there.")
            for name in _own_backwards(outputs):
                self.doubt(f"has its own backward pass in {name}. The net differentiates the forward one.")
            return self._device.type != "cpu" or not torch.equal(before, torch.get_rng_state())
        return True

    @contextlib.contextmanager
    def borrowed(self, training: bool) -> Iterator[None]:
        """The module in that mode, for any use."""
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            _generators_kept(),
            _attributes_kept(self.module),
            _values_kept(self._tensors),
            _set_for_tracing(),
        ):
            self.module.train()  # Some empty a cache then, which evaluation made of their parameters.
            self.module.train(training)
            for part in self.module.modules():
                if isinstance(part, torch.nn.modules.batchnorm._BatchNorm) and part.momentum is None:
                    part.momentum = _USUAL_MOMENTUM
                    self.doubt(f"has batch norm with momentum=None. The net has {_USUAL_MOMENTUM} there.")
            yield

    @contextlib.contextmanager
    def exporting(self, batch_size: int | None = None) -> Iterator[None]:
        try:
            with _quiet():
                yield
        except Exception as error:  # The module's own code runs, and may raise anything.
            is_branching = isinstance(error, GuardOnDataDependentSymNode)
            cause = "What it does depends on the values in a tensor" if is_branching else first_line(error)
            shapes = " and ".join(str((batch_size, *x.shape[1:])) for x in self._samples)
            raise BadFormatError(
                f"{self.label} cannot be imported: torch.export fails{f' on {shapes}' * bool(batch_size)}. "
                f"{cause.rstrip('.')}{_place_of(error)}."
            ) from error

    def _inputs(self, batch_size: int) -> tuple[Any, ...]:
        samples = (
            x.to(self._device, self.dtype if x.is_floating_point() else x.dtype) for x in self._samples
        )
        return tuple(x.repeat_interleave(batch_size, 0) for x in samples)


def _lengths(value: Any) -> list[int]:
    shapes = (x.shape for x in tree_leaves(value) if torch.is_tensor(x))
    return [size for size in itertools.chain(*shapes) if isinstance(size, int) and size]


def _place_of(error: BaseException) -> str:
    """The last line of the module's own code."""
    libraries = [Path(torch.__file__).parent, Path(__file__).parent, Path(contextlib.__file__)]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.line and not any(map(Path(frame.filename).is_relative_to, libraries)):
            return f", in line {frame.lineno} of {Path(frame.filename).name}: {frame.line:.120}"
    return ""


def _own_backwards(outputs: Any) -> list[str]:
    waiting, seen = [getattr(y, "grad_fn", None) for y in tree_leaves(outputs)], set()
    while waiting:
        if (step := waiting.pop()) is not None and step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return sorted({step._forward_cls.__name__ for step in seen if hasattr(step, "_forward_cls")})


def _other_generators() -> Any:
    return random.getstate(), repr(np.random.get_state())


@contextlib.contextmanager
def _generators_kept() -> Iterator[None]:
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


@contextlib.contextmanager
def _attributes_kept(module: Any) -> Iterator[None]:
    own = [vars(part) for part in module.modules()]
    inner = [value for attributes in own for value in attributes.values() if isinstance(value, dict | list)]
    saved = [(container, copy.copy(container)) for container in (*own, *inner)]
    try:
        yield
    finally:
        for container, contents in saved:
            now = [*container, *container.values()] if isinstance(container, dict) else container
            then = [*contents, *contents.values()] if isinstance(contents, dict) else contents
            if list(map(id, now)) != list(map(id, then)):
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(contents)


@contextlib.contextmanager
def _values_kept(tensors: Sequence[Any]) -> Iterator[None]:
    saved = [(x, x.detach().clone(), x.requires_grad) for x in tensors]
    try:
        yield
    finally:
        for x, values, requires_grad in saved:
            if not torch.equal(x, values):
                x.data.copy_(values)
            if x.requires_grad != requires_grad:
                x.requires_grad = requires_grad


@contextlib.contextmanager
def _set_for_tracing() -> Iterator[None]:
    """Fused attention hides its layers, and a stack trace for each node only takes time."""
    was_enabled, settings = torch.backends.mha.get_fastpath_enabled(), vars(torch.fx.config)
    omitted = settings.get("do_not_emit_stack_traces")
    torch.backends.mha.set_fastpath_enabled(False)
    settings["do_not_emit_stack_traces"] = True
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
        settings["do_not_emit_stack_traces"] = omitted


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A failing export prints pages."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
