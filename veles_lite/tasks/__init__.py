"""Tasks: the kinds of targets that a net can learn, each in its own module.

A subclass of `Task` adds another.
"""

import importlib
import pkgutil

from veles_lite.tasks.base import Frame, Gallery, Given, Recipe, Takes, Task, expected, task_named, tasks
from veles_lite.tasks.classes import Classes
from veles_lite.tasks.masks import Masks
from veles_lite.tasks.metrics import Metric
from veles_lite.tasks.numbers import Numbers
from veles_lite.tasks.reconstruction import Reconstruction
from veles_lite.tasks.tags import Tags

__all__ = [
    "Classes",
    "Frame",
    "Gallery",
    "Given",
    "Masks",
    "Metric",
    "Numbers",
    "Recipe",
    "Reconstruction",
    "Tags",
    "Takes",
    "Task",
    "expected",
    "task_named",
    "tasks",
]

# Importing a module registers its tasks, so a new one need not be listed above.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
