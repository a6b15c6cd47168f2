"""Gathers what the report shows, and fills its template. Escaping is the template's job alone."""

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
from veles_lite._drawing.svg import to_svg
from veles_lite._engine.finding import keyed_units
from veles_lite._support.text import escaped, printable
from veles_lite.config import root
from veles_lite.loader import CLASS_NAME, TEST, TRAIN, VALID
from veles_lite.net import Node
from veles_lite.net._table import parameter_count
from veles_lite.report import _charts, _sections
from veles_lite.report._charts import Series, chart, thinned
from veles_lite.znicz._training.live_net import all_layers_of

if TYPE_CHECKING:
    from veles_lite.report._reporter import Reporter

_MOST_CONFIG_CHARACTERS = 100_000


def render(reporter: Reporter, status: str, reason: str) -> str:
    loader, decision, workflow = reporter._loader, reporter._decision, reporter._whole
    nodes, units = all_layers_of(workflow).nodes, keyed_units(workflow)
    rows = [_layer_row(node, units[node.name]) for node in nodes]
    # The figures of one set: the one that says most about new data.
    part = next((part for part in (TEST, VALID, TRAIN) if decision.scores[part]), None)
    examples = None if part is None else reporter._examples_.get(part)
    return _template().render(
        title=reporter.title,
        status=status,
        reason=printable(reason),
        refresh=max(5, round(reporter.interval)) if status == "running" else None,
        written=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        data=loader.description,
        findings=loader._findings_,
        samples=dict(zip(("training", "validation", "test"), reversed(loader.class_lengths), strict=True)),
        figures=_figures(loader, decision, sum(row["parameters"] for row in rows)),
        charts=list(filter(None, _curves(decision, *reporter._step_losses()))),
        history=decision.history,
        best_epoch=decision.best_epoch,
        scored=None if part is None else _scored(part, decision),
        classes=None if part is None else _sections.classes(decision.scores[part], loader.class_names),
        examples=examples and _sections.examples(examples, loader, decision.evaluator),
        filters=_sections.filters([units[node.name] for node in nodes], loader),
        layers=rows,
        graph=to_svg(workflow),
        command=reporter.command,
        facts=_facts(reporter),
        settings=_settings(loader, decision),
        frame=_charts,
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=lambda value: escaped(value) if type(value) is str else value,  # Markup is ours.
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = lambda value, spec=",": "–" if value is None else format(value, spec)
    return environment.get_template("report.html.jinja")


def _scored(part: int, decision: Any) -> str:
    if part != TEST:
        epoch = len(decision.history) + (f"{CLASS_NAME[part]}_loss" in decision._open_epoch)
        return f"{'the validation set after' if part == VALID else 'the training set in'} epoch {epoch}"
    has_best = decision.best_epoch and hasattr(decision.workflow, "best_weights")
    return "the test set" + (f", with the weights of epoch {decision.best_epoch}" if has_best else "")


def _figures(loader: Any, decision: Any, parameters: int) -> list[tuple[str, str]]:
    def figure(name: str, loss: float, accuracy: float | None) -> tuple[str, str]:
        return (
            (f"{name} loss", f"{loss:.4g}") if accuracy is None else (f"{name} accuracy", f"{accuracy:.2%}")
        )

    history, figures = decision.history, []
    if (test := decision.scores[TEST]) is not None:
        figures.append(figure("Test", test.loss, test.accuracy))
    if decision.best_epoch:
        best = history[decision.best_epoch - 1]
        name = "Validation" if decision.best_by == "last" else "Best val."
        name, part = (name, "validation") if loader.class_lengths[VALID] else ("Training", "train")
        figures.append(figure(name, best[f"{part}_loss"], best[f"{part}_accuracy"]))
    figures.append(("Epochs", f"{len(history)}" + (f" of {n}" if (n := decision.max_epochs) else "")))
    if seconds := sum(epoch.get("train_seconds", 0) for epoch in history):
        figures.append(
            ("Training time", f"{seconds:.1f} s" if seconds < 600 else f"{seconds / 60:,.0f} min"),
        )
        figures.append(("Samples a second", f"{len(history) * loader.class_lengths[TRAIN] / seconds:,.0f}"))
    return [*figures, ("Parameters", f"{parameters:,}")]


def _curves(decision: Any, last_step: int, losses: list[float]) -> list[dict[str, Any] | None]:
    def series(figure: str) -> list[Series]:
        lines = [
            Series(name, part, [(epoch["epoch"], epoch[f"{part}_{figure}"]) for epoch in decision.history])
            for name, part in (("training", "train"), ("validation", "validation"))
        ]
        test = decision.scores[TEST]
        return [*lines, Series("test", "test", [(decision.best_epoch, test and getattr(test, figure))])]

    return [
        chart("Loss", "epoch", series("loss")),
        chart("Accuracy", "epoch", series("accuracy"), percent=True),
        chart("Loss by step", "training step", [Series("training", "train", thinned(losses, last_step))]),
    ]


def _layer_row(node: Node, layer: Any) -> dict[str, Any]:
    return {
        "name": node.name,
        "kind": node.unit_class.__name__,
        "output": " × ".join(map(str, node.output.sample_shape if node.output else ())),
        "parameters": parameter_count(node),
        "flops": layer.work()[0] // len(layer.output) if layer.is_initialized else 0,
    }


def _facts(reporter: Reporter) -> dict[str, Any]:
    evaluator = reporter._decision.evaluator
    device = evaluator.device
    versions = {"veles_lite": __version__, "Python": platform.python_version(), "NumPy": np.__version__}
    facts = {"Seed": reporter._whole._run_seed, "Device": repr(device)}
    if device.backend == "ocl":
        versions["PyOpenCL"] = sys.modules["pyopencl"].VERSION_TEXT
        facts["Kernels"] = f"{device.profile} profile, {device.cores} compute units"
    return facts | {
        "Precision": evaluator.output.dtype.name,
        "Processes": reporter.peers.size,
        "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "System": f"{platform.system()} {platform.release()}, {platform.machine()}",
    }


def _settings(loader: Any, decision: Any) -> dict[str, str]:
    """The config tree, and what the workflow was really given: a script need not use the tree."""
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
        name: pprint.pformat(value, width=120, sort_dicts=False, compact=True)[:_MOST_CONFIG_CHARACTERS]
        for name, value in (("Config: root", root.__content__), ("Settings in effect", in_effect))
    }
