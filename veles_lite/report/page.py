"""Gathers what the report shows, and fills its template. The template does all of the HTML escaping."""

from __future__ import annotations

import functools
import platform
import pprint
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from veles_lite import __version__
from veles_lite.config import root
from veles_lite.drawing.svg import to_svg
from veles_lite.engine.finding import units_by_unique_name
from veles_lite.loader import TEST, TRAIN, VALID, Loader
from veles_lite.net import Node
from veles_lite.net.net import parameter_count
from veles_lite.report import charts, figures, sections
from veles_lite.support.text import escaped, printable
from veles_lite.znicz.decision import Decision
from veles_lite.znicz.training.live_net import all_layers_of

if TYPE_CHECKING:
    from veles_lite.report.reporter import Reporter

_MAX_CONFIG_CHARACTERS = 100_000


def render(reporter: Reporter, status: str, reason: str) -> str:
    """Return the HTML of the report. `status` is a word such as "running", and `reason` explains it."""
    loader, decision, workflow = reporter.loader, reporter.decision, reporter.watched
    nodes, units = all_layers_of(workflow).nodes, units_by_unique_name(workflow)
    rows = [_layer_row(node, units[node.name]) for node in nodes]
    # The page shows the scores and samples of one set: the one that says most about new data.
    part = next((part for part in (TEST, VALID, TRAIN) if decision.scores[part]), None)
    examples = None if part is None else reporter.examples_.get(part)
    present_threshold = getattr(decision.evaluator, "current_threshold", None)
    return _template().render(
        title=reporter.title,
        status=status,
        reason=printable(reason),
        refresh=max(5, round(reporter.interval)) if status == "running" else None,
        written=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        data=loader.description,
        findings=loader.findings_,
        samples=dict(zip(("training", "validation", "test"), reversed(loader.class_lengths), strict=True)),
        figures=figures.tiles(loader, decision, sum(row["parameters"] for row in rows)),
        charts=figures.curves(decision, *reporter.recent_losses()),
        epochs=figures.epochs_table(decision),
        metrics=None if part is None else figures.metrics_table(decision.scores[part]),
        threshold=decision.best_threshold if part == TEST else present_threshold,
        best_epoch=decision.best_epoch,
        scored=None if part is None else _describe_scored_set(part, decision),
        classes=None if part is None else sections.classes_section(decision.scores[part], loader.class_names),
        examples=examples and sections.examples_section(examples, loader, decision.evaluator.make_task()),
        filters=sections.filters_section([units[node.name] for node in nodes], loader),
        layers=rows,
        graph=to_svg(workflow),
        command=reporter.command,
        facts=_facts(reporter),
        settings=_settings(loader, decision),
        frame=charts,  # The template reads the size and margins of a chart from this module.
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        # Control codes in text are made visible. Finished HTML is a subclass of str, and is left alone.
        finalize=lambda value: escaped(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = lambda value, spec=",": "–" if value is None else format(value, spec)
    return environment.get_template("report.html.jinja")


def _describe_scored_set(part: int, decision: Decision) -> str:
    """Say which set the page's scores are of, and with which weights they were reached."""
    if part != TEST:
        epoch = len(decision.history) + decision.is_scored_in_open_epoch(part)
        return f"{'the validation set after' if part == VALID else 'the training set in'} epoch {epoch}"
    has_best = decision.best_epoch and hasattr(decision.workflow, "best_weights")
    return "the test set" + (f", with the weights of epoch {decision.best_epoch}" if has_best else "")


def _layer_row(node: Node, layer: Any) -> dict[str, Any]:
    """Return a layer's row in the table of layers. Its operations are those for one sample."""
    flops, _bytes = layer.work() if layer.is_initialized else (0, 0)
    return {
        "name": node.name,
        "kind": node.unit_class.__name__,
        "output": " × ".join(map(str, node.output.sample_shape if node.output else ())),
        "parameters": parameter_count(node),
        "flops": flops // len(layer.output) if flops else 0,
    }


def _facts(reporter: Reporter) -> dict[str, Any]:
    """Return the seed, the device and the versions, which someone needs to repeat the run."""
    evaluator = reporter.decision.evaluator
    device = evaluator.device
    versions = {"veles_lite": __version__, "Python": platform.python_version(), "NumPy": np.__version__}
    facts = {"Seed": reporter.watched.run_seed, "Device": repr(device)}
    if device.backend == "ocl":
        versions["PyOpenCL"] = sys.modules["pyopencl"].VERSION_TEXT
        facts["Kernels"] = f"{device.profile} profile, {device.cores} compute units"
    return facts | {
        "Precision": evaluator.output.dtype.name,
        "Processes": reporter.peers.size,
        "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "System": f"{platform.system()} {platform.release()}, {platform.machine()}",
    }


def _settings(loader: Loader, decision: Decision) -> dict[str, str]:
    """Return the config tree, and the settings in effect, since a script need not use the tree."""
    in_effect = {
        "minibatch_size": loader.max_total_minibatch_size,
        "validation_ratio": loader.validation_ratio,
        "normalization_type": loader.normalization_type,
        "max_epochs": decision.max_epochs,
    }
    for name in ("loss_function", "gd_config", "layers"):
        if value := getattr(decision.workflow, name, None):
            in_effect[name] = value
    return {
        name: pprint.pformat(value, width=120, sort_dicts=False, compact=True)[:_MAX_CONFIG_CHARACTERS]
        for name, value in (("Config: root", root.__content__), ("Settings in effect", in_effect))
    }
