"""The base of every layer's gradient unit."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from zope.interface import implementer

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import Device
from veles_lite.distributable import IDistributable
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.memory import Array
from veles_lite.net.layer import Accesses, HasTraits
from veles_lite.net.registry import register
from veles_lite.settings import DEMANDED, Setting, keywords_of, setting, settings_of
from veles_lite.support.dtypes import precision_of
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.padded import PaddedGradient
from veles_lite.znicz.compute.update.rule import SETTINGS, UpdateSettings
from veles_lite.znicz.forward_base import Forward, require_real
from veles_lite.znicz.updater import OwnUpdater

__all__ = ["GradientDescentBase"]

#: The attributes that `link_forward` links, where the layer has them.
_SHARED_WITH_FORWARD = ("input", "output", "weights", "bias", "input_offset", "mask", "batch_size")


@implementer(IDistributable)
class GradientDescentBase(AcceleratedUnit, UpdateSettings, HasTraits):
    """The base of a layer's gradient unit, which does its backward pass.

    `err_output` is the loss's gradient at the layer's output, and `err_input` that at its input. Subclasses
    write `err_input` if `need_err_input`, and ``gradient_<name>`` for each parameter of the layer if
    `need_gradient_weights`. They must not change `err_output`. With `apply_gradient`, this class then updates
    the parameters; most of its settings are those of that update.
    """

    MAPPING: ClassVar[str | Collection[str]] = ()
    #: The parameters that the unit computes gradients for. Linking it to a layer adds those of the layer.
    PARAMETERS: tuple[str, ...] = ("weights", "bias")
    #: Attributes that `link_forward` takes from the layer, besides its arrays, its settings and all demands.
    FORWARD_ATTRS: ClassVar[tuple[str, ...]] = ()
    #: The forward class, for a unit that may be linked by hand: it then has that class's default settings.
    LAYER: ClassVar[Any] = None
    view_group = "TRAINER"
    step_phase = "backward"
    #: The parameters that are updated by the settings that end in ``_bias``, such as ``learning_rate_bias``.
    BIASES: ClassVar[tuple[str, ...]] = ("bias",)
    #: For how many epochs the workflow keeps the layer frozen.
    frozen_epochs: float = 0
    #: Whether the layer is frozen in the present epoch.
    is_frozen_now: Any = False

    need_err_input: bool = setting(True, "Whether the unit computes the gradient at the layer's input.")
    need_gradient_weights: bool = setting(True, "Whether the unit computes the gradients of the parameters.")
    apply_gradient: bool = setting(True, "Whether the unit also updates the parameters, without an updater.")

    input: Array
    err_output: Array

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        for name, declared in self._settings_shared_with(self.LAYER).items():
            if not hasattr(self, name):
                setattr(self, name, declared.initial_value)
            if declared.default is DEMANDED:
                self.demand(name)
        #: The factors by which a schedule multiplies the learning rates at present.
        self.rate_factor = self.rate_factor_bias = 1.0
        self.forward_unit: Forward | None = None
        self.own_updater: OwnUpdater | None = None
        self.output, self.weights, self.bias = Array(), Array(), Array()
        self.err_input = Array(shallow_pickle=True)
        self.gradient_weights, self.gradient_bias = Array(shallow_pickle=True), Array(shallow_pickle=True)
        #: The number of rows of `err_output` that belong to samples, or None if all do.
        self.batch_size: int | None = None
        self.demand("input", "err_output")
        self._link_parameters()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register(cls, is_gradient=True)

    @property
    def current_batch_size(self) -> int:
        """The number of rows of `err_output` that belong to samples now."""
        return len(self.err_output) if self.batch_size is None else self.batch_size

    @property
    def layer_name(self) -> str:
        """The name of the forward unit if `link_forward` was called, else this unit's own."""
        return self.name if self.forward_unit is None else self.forward_unit.name

    def link_forward(self, forward: Forward) -> Self:
        """Link all that this unit shares with its forward unit. Only `err_output` is then left to link."""
        self.forward_unit = forward
        self._link_parameters()
        if self.name == type(self).__name__:  # Stored state is filed by name, so names must differ.
            self.name = f"gd_{forward.name}"
        names = dict.fromkeys((*_SHARED_WITH_FORWARD, *self.FORWARD_ATTRS, *sorted(self.demanded)))
        self.link_attrs(forward, *(name for name in names if hasattr(forward, name)))
        return self.link_settings(forward)

    def link_settings(self, forward: Forward) -> Self:
        """Link those of the layer's declared settings that are not linked yet."""
        names = self._settings_shared_with(type(forward))
        return self.link_attrs(forward, *(name for name in names if name not in self.data_links))

    def checked_setting(self, name: str) -> Any:
        """Return the normal form of a setting of this unit, or of its `LAYER`."""
        declared = settings_of(self.LAYER).get(name)
        return (
            super().checked_setting(name) if declared is None else declared.checked(getattr(self, name), self)
        )

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        """Allocate `err_input` and the parameters' gradients, or return True to be called again later.

        Settings of the update among `kwargs`, such as ``learning_rate``, replace the unit's own.
        """
        if super().initialize(device=device, **kwargs):
            return True
        if given := [name for name in SETTINGS if name in kwargs]:
            for name in given:
                setattr(self, name, kwargs[name])
            self.check_setting_values()
        require_real(self, "input", self.input, or_integers=True)
        require_real(self, "err_output", self.err_output)
        if self.err_output.dtype != precision_of(self.input.dtype):
            raise BadFormatError(
                f"{self} has a {self.input.dtype} input but a {self.err_output.dtype} err_output."
            )
        if self.output:
            self.require_size("err_output", self.output.shape)
        if self.need_err_input:
            self.allocate("err_input", self.input.shape, self.err_output.dtype)
        self._link_parameters()
        for name in self.PARAMETERS:
            if self.need_gradient_weights and (parameter := getattr(self, name)):
                self.allocate(f"gradient_{name}", parameter.shape, parameter.dtype)
        return None

    def run(self) -> None:
        self._backend_run_()  # This is `numpy_run` or `ocl_run`, whichever suits the device.
        if self.apply_gradient and self.own_updater is not None:
            self.own_updater.run()

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | ({} if self.own_updater is None else self.own_updater.get_state())

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        if self.own_updater is not None:
            self.own_updater.set_state(state)

    def require_size(self, name: str, shape: tuple[int, ...]) -> None:
        """Raise `BadFormatError` unless the Array `name` has as many elements as `shape`."""
        array = getattr(self, name)
        if array.size != math.prod(shape):
            raise BadFormatError(
                f"{name!r} of {self} has the shape {array.shape}, where the layer needs {shape}."
            )

    def arrays_to_sum(self) -> list[Array]:
        """Return the parameters' gradients, which data-parallel training sums over all processes."""
        return [gradient for _, gradient in self.parameter_pairs().values()]

    def work(self) -> tuple[int, int]:
        return 0, self.err_output.nbytes + self.err_input.nbytes

    def accesses(self) -> Accesses | None:
        """Return what a run reads and writes, or None unless both this unit and its layer can be planned."""
        layer = self.forward_unit
        if not self.TRAITS.static or layer is None or (forward := layer.accesses()) is None:
            return None
        arrays_of = {"input": forward.reads, "output": forward.writes}
        reads = [array for kind in layer.kept_for_backward() for array in arrays_of[kind]]
        return Accesses([self.err_output, *reads], [getattr(self, name) for name in self.written_errors()])

    def written_errors(self) -> list[str]:
        """Return the names of the gradients at the inputs that a run writes."""
        return getattr(self, "err_input_names", ["err_input"]) if self.need_err_input else []

    def parameter_pairs(self) -> dict[str, tuple[Array, Array]]:
        """Return each parameter that has a gradient, together with that gradient, by name."""
        pairs = {name: (getattr(self, name), getattr(self, f"gradient_{name}")) for name in self.PARAMETERS}
        return {name: pair for name, pair in pairs.items() if all(pair)}

    def _link_parameters(self) -> None:
        """Link the layer's parameters, some of which it may name only once it is initialized."""
        for name in getattr(self.forward_unit, "PARAMETERS", ()):
            if name not in (*self.data_links, *Forward.PARAMETERS):
                self.link_attrs(self.forward_unit, name)
        for name, (source, source_name, _) in self.data_links.items():
            # A unit whose ``gradient_<name>`` is not an Array updates that parameter itself.
            is_array = isinstance(getattr(self, f"gradient_{name}", None), Array | None)
            is_parameter = isinstance(source, Forward) and name == source_name and name in source.PARAMETERS
            if is_array and is_parameter:
                self.PARAMETERS = tuple(dict.fromkeys((*self.PARAMETERS, name)))
        for name in self.PARAMETERS:
            if not hasattr(self, name):
                setattr(self, name, Array())
            if not hasattr(self, f"gradient_{name}"):
                setattr(self, f"gradient_{name}", Array(shallow_pickle=True))

    @classmethod
    def _settings_shared_with(cls, layer: type) -> dict[str, Setting]:
        """Return the settings of the forward class `layer` that this unit takes over from it.

        Those of `Forward`, and those that this unit declares itself, are left out.
        """
        others = keywords_of(Forward) | keywords_of(cls)
        return {name: declared for name, declared in settings_of(layer).items() if name not in others}

    def after_initialize(self) -> None:
        super().after_initialize()
        layer = self.forward_unit
        if layer is None and self.input.lengths:
            raise ConfigError(f"{self} reads padded sequences, and so needs its layer: use link_forward.")
        # A layer has a wrapper only if it reads padded sequences.
        self.wrapper_ = PaddedGradient(self, layer) if layer is not None and layer.wrapper_ else None
        if self.apply_gradient and self.parameter_pairs():
            self.own_updater = self.own_updater or OwnUpdater(self)
            self.own_updater.initialize(device=self.device)
        else:
            self.own_updater = None
