"""The preprocessing of samples that have been resized and cropped already."""

import dataclasses

from veles_lite.loader.pipeline.geometry import CenterCrop, Resize
from veles_lite.loader.pipeline.stages import plan
from veles_lite.loader.preprocessing import Preprocessing


def at_input_size(preprocessing: Preprocessing) -> Preprocessing:
    """The same without resizing and cropping, for samples that have had both already."""
    steps = plan(preprocessing.operations(), preprocessing.raw_state(1))
    sizing = [place for place, step in enumerate(steps) if type(step.operation) in (Resize, CenterCrop)]
    shape = steps[sizing[-1]].result.shape if sizing else preprocessing.raw_shape
    if shape == preprocessing.raw_shape and any(steps[place].result.shape != shape for place in sizing):
        return preprocessing  # They zoom, and a sample of this size counts as a raw one.
    rest = [settings for place, settings in enumerate(preprocessing.pipeline) if place not in sizing]
    return dataclasses.replace(preprocessing, raw_shape=shape, pipeline=rest)
