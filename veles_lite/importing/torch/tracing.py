"""Runs ``torch.export`` on a module, which gives a *program*: a graph of PyTorch's operators.

Exporting runs the module's own code, which may have side effects. Afterwards these are restored: the modules'
attributes with any dicts and lists among them, their parameters and buffers, and the global random generators
of Python, NumPy and PyTorch. Changes inside other objects, such as a module's own generator, remain.
"""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import logging
import operator
import random
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.fx.config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves

from veles_lite.error import BadFormatError
from veles_lite.importing.builder.trials import TRIAL_BATCH_SIZES
from veles_lite.importing.torch.calls import name_of, uses_only_shapes
from veles_lite.support.text import first_line

#: The builder tells the batch from other axes by its size, and compares the nets for two sizes. So these
#: primes are tried in turn, until there are two that divide no other axis of the module's tensors.
_CANDIDATE_BATCH_SIZES = (*TRIAL_BATCH_SIZES, 37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89, 97)
_DEFAULT_MOMENTUM = 0.1


class Tracer:
    """Exports `module` for inputs like `batches`. `keywords` go to its ``forward``; `label` names it."""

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
        #: The ways in which the net will train differently from the module. Each text follows `label`.
        self.warnings: dict[str, None] = {}

    def warn(self, text: str) -> None:
        self.warnings[text] = None

    def evaluation_programs(self) -> dict[int, Any]:
        """Export the module in evaluation mode at two batch sizes, and return the programs by batch size.

        This also sets `input_names`.
        """
        programs: dict[int, Any] = {}
        ambiguous: set[int] = set()
        for size in _CANDIDATE_BATCH_SIZES:
            if size in ambiguous:
                continue
            program = self.program(size, training=False)
            # A program's own batch size divides its batch axes, so it can only rule out the other sizes.
            axis_sizes = {n for node in program.graph.nodes for n in _axis_sizes(node.meta.get("val"))}
            ambiguous |= {
                other
                for other in _CANDIDATE_BATCH_SIZES
                if other != size and any(n % other == 0 for n in axis_sizes)
            }
            programs = {other: each for other, each in programs.items() if other not in ambiguous}
            programs[size] = program
            if len(programs) == len(TRIAL_BATCH_SIZES):
                names = [x for x in program.graph_signature.user_inputs if isinstance(x, str)]
                self.input_names = names[: len(self._samples)]  # The rest are the keywords.
                return programs
        raise BadFormatError(
            f"{self.label} cannot be imported: its batch cannot be told from its other axes."
        )

    def program(self, batch_size: int, training: bool) -> Any:
        """Export the module in one mode and at one batch size, without the assertions that PyTorch adds."""
        with self.in_mode(training), self.exporting(batch_size):
            program = torch.export.export(self.module, self._inputs(batch_size), self._keywords, strict=False)
        graphs = [part.graph for part in program.graph_module.modules() if hasattr(part, "graph")]
        for node in [node for graph in graphs for node in graph.nodes]:
            if node.op == "call_function" and "_assert" in str(node.target) and not node.users:
                node.graph.erase_node(node)
        return program

    def is_random_in_training(self) -> bool:
        """Run the module once in training mode, and return whether it may use PyTorch's random numbers.

        The answer is also True if that cannot be told, because the run fails or is not on the CPU. The run
        adds `warnings` for what a program does not show: randomness in Python, and custom backward passes.
        """
        with self.in_mode(training=True), _quiet(), contextlib.suppress(Exception):
            before, in_python = torch.get_rng_state(), _python_random_state()
            outputs = self.module(*self._inputs(batch_size=2), **self._keywords)
            if in_python != _python_random_state():
                self.warn("draws random numbers in Python as it trains. The net follows evaluation there.")
            for name in _custom_backward_names(outputs):
                self.warn(f"has its own backward pass in {name}. The net differentiates the forward one.")
            return self._device.type != "cpu" or not torch.equal(before, torch.get_rng_state())
        return True

    @contextlib.contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        """Put the module into training or evaluation mode, and undo the side effects of running it."""
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            _restoring_generators(),
            _restoring_attributes(self.module),
            _restoring_tensors(self._tensors),
            _tracing_settings(),
        ):
            self.module.train()  # This empties the caches that some modules fill in evaluation.
            self.module.train(training)
            for part in self.module.modules():
                if isinstance(part, torch.nn.modules.batchnorm._BatchNorm) and part.momentum is None:
                    part.momentum = _DEFAULT_MOMENTUM
                    self.warn(f"has batch norm with momentum=None. The net has {_DEFAULT_MOMENTUM} there.")
            yield

    @contextlib.contextmanager
    def exporting(self, batch_size: int | None = None) -> Iterator[None]:
        """Silence PyTorch, and turn any failure into a short `BadFormatError`."""
        try:
            with _quiet():
                yield
        except Exception as error:  # The module's own code runs, and may raise anything.
            is_branching = isinstance(error, GuardOnDataDependentSymNode)
            cause = "What it does depends on the values in a tensor" if is_branching else first_line(error)
            shapes = " and ".join(str((batch_size, *x.shape[1:])) for x in self._samples)
            inputs = f" on {shapes}" if batch_size else ""
            raise BadFormatError(
                f"{self.label} cannot be imported: torch.export fails{inputs}. "
                f"{cause.rstrip('.')}{_source_line_of(error)}."
            ) from error

    def _inputs(self, batch_size: int) -> tuple[Any, ...]:
        samples = (
            x.to(self._device, self.dtype if x.is_floating_point() else x.dtype) for x in self._samples
        )
        return tuple(x.repeat_interleave(batch_size, 0) for x in samples)


def _axis_sizes(value: Any) -> list[int]:
    shapes = (x.shape for x in tree_leaves(value) if torch.is_tensor(x))
    return [size for size in itertools.chain(*shapes) if isinstance(size, int) and size]


def _source_line_of(error: BaseException) -> str:
    """Return where in the module's own code `error` arose, as the end of a sentence."""
    libraries = [Path(torch.__file__).parent, Path(__file__).parent, Path(contextlib.__file__)]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.line and not any(map(Path(frame.filename).is_relative_to, libraries)):
            return f", in line {frame.lineno} of {Path(frame.filename).name}: {frame.line:.120}"
    return ""


def _custom_backward_names(outputs: Any) -> list[str]:
    """Return the names of the ``torch.autograd.Function`` classes through which `outputs` were computed."""
    waiting, seen = [getattr(y, "grad_fn", None) for y in tree_leaves(outputs)], set()
    while waiting:
        if (step := waiting.pop()) is not None and step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return sorted({step._forward_cls.__name__ for step in seen if hasattr(step, "_forward_cls")})


def _python_random_state() -> Any:
    return random.getstate(), repr(np.random.get_state())


@contextlib.contextmanager
def _restoring_generators() -> Iterator[None]:
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


@contextlib.contextmanager
def _restoring_attributes(module: Any) -> Iterator[None]:
    """Restore the attributes of all submodules, and the contents of those that are dicts or lists."""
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
def _restoring_tensors(tensors: Sequence[Any]) -> Iterator[None]:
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
def _tracing_settings() -> Iterator[None]:
    """Switch off fused attention, which hides its layers, and stack traces, which only take time."""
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
    """Hide logs, warnings and stderr, since a failing export prints pages of them."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def without_writes_through_views(program: Any, tracer: Tracer) -> Any:
    """Return `program`, functionalised by PyTorch if it writes through a view.

    Otherwise an in-place operator can be read as its plain form. PyTorch's rewriting takes several times as
    long as the export, so it is used only where needed.
    """
    parts = (part for part in program.graph_module.modules() if hasattr(part, "graph"))
    signature = program.graph_signature
    constants = {*signature.inputs_to_buffers, *signature.inputs_to_lifted_tensor_constants}
    if not any(_writes_through_views(part.graph, constants) for part in parts):
        return program
    with tracer.in_mode(training=False), tracer.exporting():
        program.graph_module.recompile()
        return program.run_decompositions({})


def _writes_through_views(graph: Any, constants: set[str]) -> bool:
    """Whether an in-place operator changes an input, the state, or a view that is read later.

    Writes to values that are computed from `constants` alone do not count, since PyTorch carries those out.
    """
    owners: dict[Any, Any] = {}  # For each node, the node that allocated its memory.
    views: dict[Any, list[Any]] = defaultdict(list)  # For each owner, the nodes so far in its memory.
    # These nodes depend on the inputs or the parameters.
    variable = {node for node in graph.find_nodes(op="placeholder") if node.name not in constants}
    for node in graph.nodes:
        schema = getattr(node.target, "_schema", None)
        if variable.intersection(node.all_input_nodes) and not (schema and uses_only_shapes(node.target)):
            variable.add(node)
        is_alias = schema and schema.arguments and schema.arguments[0].alias_info and node.args
        owner = owners.get(node.args[0], node) if is_alias or node.target is operator.getitem else node
        owners[node] = owner
        if schema and schema.is_mutable and name_of(node.target) != "detach":
            # Nodes compare by their position in the graph.
            is_read_later = any(user > node for view in views[owner] for user in view.users)
            if owner.op == "placeholder" or (node in variable and (is_read_later or not is_alias)):
                return True
        views[owner].append(node)
    return False
