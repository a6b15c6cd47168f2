"""The classes that layers and their workflows derive from."""

from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase

__all__ = ["Forward", "GradientDescentBase"]
