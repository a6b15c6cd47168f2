"""Describes a model for ``veles-lite inspect``."""

from __future__ import annotations

from pathlib import Path

from veles_lite.error import UserError
from veles_lite.finetuning import recipe
from veles_lite.finetuning.backbone import Backbone, image_shape, open_backbone
from veles_lite.loader.formats.tables import TableFormat
from veles_lite.net import Net
from veles_lite.net.heads import classifier_of
from veles_lite.net.net import parameter_count
from veles_lite.pretrained.finding import is_repository
from veles_lite.signature import Output
from veles_lite.snapshots.container import BEST
from veles_lite.support.text import listed, quoted, table

#: A folder that holds one of these is a model, and not a data set.
_FILES_OF_A_MODEL = (BEST, "model*.safetensors", "model.onnx", "onnx/*.onnx")
_DATA_SUFFIXES = (*TableFormat.SUFFIXES, ".npz", ".npy", ".gz")


def is_model(source: str) -> bool:
    """Whether `source` names a model, and not a data set."""
    path = Path(source).expanduser()
    if path.is_dir():
        return any(any(path.glob(name)) for name in _FILES_OF_A_MODEL)
    suffix = path.suffix.lower()
    # A mistyped path such as data/x.csv looks like a name on the model hub, but must not be sent there.
    return suffix in (".onnx", ".safetensors") or (suffix not in _DATA_SUFFIXES and is_repository(source))


def about_model(source: str, size: int | tuple[int, int] | None) -> list[str]:
    """Return the lines about a model: its inputs and outputs, its layers, and how it would be fine-tuned."""
    backbone = open_backbone(source, size)
    net = backbone.net
    count = sum(map(parameter_count, net.nodes))
    opening = f"Model: {source}, with {len(net.nodes):,} layers and {count:,} parameters."
    return [
        opening,
        "",
        _inputs_and_outputs_table(net),
        *_about_output(net.signature.output),
        "",
        str(net),
        "",
        *_about_fine_tuning(backbone),
    ]


def _inputs_and_outputs_table(net: Net) -> str:
    """Return the table of the net's inputs and outputs, with their shapes in the source and here."""
    rows = [("", "Name", "In the source", "Here")]
    for role, pairs in (("Input", net.inputs_as_in_source()), ("Output", net.outputs_as_in_source())):
        for in_source, here in pairs:
            rows.append(
                (
                    role,
                    in_source.name,
                    _format_shape(in_source.shape),
                    f"{_format_shape(here.sample_shape)} ({here.axes})",
                )
            )
    return table(rows, "<<<<")


def _about_output(output: Output) -> list[str]:
    """Return the line that says whether the output holds logits, probabilities or numbers, if known."""
    if output.meaning is None:
        return []
    names = f": {listed(list(map(quoted, output.class_names)), 3)}" if output.class_names else ""
    return [f"{output.name!r} holds {output.meaning.replace('_', ' ')}{names}."]


def _about_fine_tuning(backbone: Backbone) -> list[str]:
    """Return the lines that say how the model would be fine-tuned, or why it cannot be."""
    try:
        image_shape(backbone.net)  # This refuses a net that does not take images.
        net = backbone.net.with_new_head()
    except UserError as error:
        return [str(error)]
    old_head, source = classifier_of(backbone.net), recipe.new_head_of(net).inputs[0]
    change = "adds a head" if old_head is None else f"replaces the head {old_head.name!r}"
    names = backbone.net.signature.output.class_names
    features = " x ".join(map(str, net.value_of(source).sample_shape))
    facts = [
        f"It {change}, which reads {features} features from {source!r}.",
        "It keeps the old head if that has all of the data's classes by name." if names else None,
        *recipe.describe_images(backbone, {}),
        f"The head learns first, and then the body at a rate of {recipe.body_rate(net):g}.",
    ]
    return ["Fine-tuning:", *(f"  {fact}" for fact in facts if fact)]


def _format_shape(sample_shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, ("N", *sample_shape)))
