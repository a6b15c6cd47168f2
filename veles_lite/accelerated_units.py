"""The base classes of units that compute on a device, through ``numpy_run`` or ``ocl_run``."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from zope.interface import Interface, classImplements

from veles_lite.backends import Device, NumpyDevice, device_from
from veles_lite.config import root
from veles_lite.error import BadFormatError, ConfigError, DeviceError, KernelBuildError
from veles_lite.kernels import Kernel, Program
from veles_lite.memory import Array, aligned_zeros, refuse_oversized
from veles_lite.opencl import sources as kernel_sources
from veles_lite.settings import setting
from veles_lite.support.declarations import still_holds
from veles_lite.support.dtypes import precision_of
from veles_lite.support.spelling import nearest_hint
from veles_lite.units import InterfaceError, Unit
from veles_lite.workflow import Workflow

if TYPE_CHECKING:
    from veles_lite.engine.arena import Arena

__all__ = ["AcceleratedUnit", "AcceleratedWorkflow", "INumpyUnit", "IOpenCLUnit", "default_dtype"]

_PRECISIONS = {"float": np.float32, "float32": np.float32, "double": np.float64, "float64": np.float64}
_VALUE_TYPES = ("float32", "float64", "int32", "int64")
#: If a launch handles this many elements, compiling its sizes in saves more time than the extra build takes.
_MIN_ELEMENTS_TO_SPECIALISE = 1 << 15


def default_dtype() -> np.dtype:
    """Return the floating-point type that ``root.common.engine.precision_type`` asks for."""
    name = root.common.engine.precision_type
    if name not in _PRECISIONS:
        raise ConfigError(f"There is no precision_type {name!r}. {nearest_hint(name, _PRECISIONS)}")
    return np.dtype(_PRECISIONS[name])


class INumpyUnit(Interface):
    """A unit that computes with NumPy."""

    def numpy_init():  # type: ignore[no-untyped-def, misc]
        """Prepare, once ``initialize`` has allocated."""

    def numpy_run():  # type: ignore[no-untyped-def, misc]
        """Do one step on the host."""


class IOpenCLUnit(Interface):
    """A unit that computes with OpenCL kernels."""

    def ocl_init():  # type: ignore[no-untyped-def, misc]
        """Build programs and fetch kernels, once ``initialize`` has allocated."""

    def ocl_run():  # type: ignore[no-untyped-def, misc]
        """Queue the kernels of one step."""


class _Skip(NamedTuple):
    """An argument of `set_args` that leaves some of the kernel's arguments as they are."""

    argument_count: int


class AcceleratedUnit(Unit):
    """A unit with a NumPy and an OpenCL implementation. The device given to `initialize` picks one."""

    view_group = "WORKER"

    force_numpy: bool = setting(
        False, "Whether the unit computes with NumPy on the host, whatever the device.", may_change=True
    )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A class that has numpy_run or ocl_run is declared to implement the matching interface. Declaring is
        # slow and is inherited, so it is skipped if a base class already has the method.
        unit_bases = [base for base in cls.__bases__ if issubclass(base, AcceleratedUnit)]
        interfaces = [
            interface
            for interface, method in ((INumpyUnit, "numpy_run"), (IOpenCLUnit, "ocl_run"))
            if hasattr(cls, method) and not any(hasattr(base, method) for base in unit_bases)
        ]
        if interfaces:
            classImplements(cls, *interfaces)

    def init_unpickled(self) -> None:
        super().init_unpickled()
        # Names that end in an underscore are transient: pickling and copying drop them.
        #: The names of the unit's kernel files, without ``.cl``, each with a dict of its own macros.
        self.sources_: dict[str, dict[str, Any]] = {}
        self.program_: Program | None = None
        self._kernel_: Kernel | None = None
        self._device_: Any = None
        #: The shared memory that holds the unit's inputs and results, if a plan has put them there.
        self.arena_: Arena | None = None
        #: Whether the planner will call `init_backend`, once it knows how the unit is fused.
        self.awaits_plan_ = False
        #: If set, each run calls ``wrapper_(unit, run)``, where ``run`` is ``numpy_run`` or ``ocl_run``.
        #: Layers that read padded sequences have such a wrapper, which takes care of the padding.
        self.wrapper_: Any = None

    @property
    def device(self) -> Any:
        """The `Device` that the unit was initialized on."""
        return self._device_

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        """Return True, which asks the workflow to call again later, if a demanded Array is still empty.

        A subclass calls this first, and returns True if it does. Otherwise it goes on to allocate its Arrays.
        """
        values = (getattr(self, name) for name in self.demanded)
        return any(isinstance(value, Array) and not value for value in values) or None

    def numpy_init(self) -> None:
        """Prepare for ``numpy_run``, once `initialize` has allocated."""

    def run(self) -> None:
        """Call ``numpy_run`` or ``ocl_run``, whichever suits the device."""
        self._backend_run_()

    def work(self) -> tuple[int, int]:
        """Return the floating-point operations and the bytes moved in one run, or 0 where unknown."""
        return 0, 0

    def allocate(self, name: str, shape: Iterable[int], dtype: DTypeLike) -> Array:
        """Give the Array attribute `name` this shape and type on the device. If both fit, its values stay."""
        shape = tuple(map(int, shape))
        refuse_oversized(f"{name!r} of {self}", shape, dtype, self.device)
        array = getattr(self, name, None)
        if array is None:
            array = Array()
            setattr(self, name, array)
        if not array or (array.shape, array.dtype) != (shape, dtype):
            array.reset(aligned_zeros(shape, dtype))
        array.initialize(self.device)
        return array

    def init_vectors(self, *arrays: Array | None) -> None:
        """Put Arrays on the unit's device."""
        for array in filter(None, arrays):
            array.initialize(self.device)

    def unmap_vectors(self, *arrays: Array | None) -> None:
        """Give the device the present values of Arrays. Launching a kernel does this for its arguments."""
        for array in filter(None, arrays):
            array.unmap()

    def build_program(
        self,
        defines: Mapping[str, Any] | None = None,
        cache_file_name: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        sources: Sequence[str] | None = None,
        sizes: Mapping[str, int] | None = None,
        elements: int = 0,
    ) -> Program:
        """Compile the files in `sources_`, or those named in `sources`, into `program_`.

        `defines` become macros. `sizes` are named integers, such as the batch size. If a launch handles many
        `elements`, they become macros too, which is faster. Otherwise they are passed as arguments, so that
        one build serves all shapes. A kernel ends its parameter list with the macro ``SIZES``, which declares
        those arguments or is empty.

        `cache_file_name` has no effect, since builds are cached by their text.
        """
        real = self.program_dtype(dtype)
        macros = {
            "sizeof_dtype": real.itemsize,
            "GPU_PROFILE": self.device.profile == "gpu",
            **(defines or {}),
        }
        arguments = dict(sizes or {})
        if _should_specialise(elements):
            macros |= arguments
            arguments = {}
        macros["SIZES"] = "".join(f", const int {name}" for name in arguments)
        macros["PASS_SIZES"] = "".join(f", {name}" for name in arguments)
        folders = _kernel_folders(type(self))
        stems = sorted(self.sources_) if sources is None else sources
        if not stems:
            raise KernelBuildError(
                f"{self} names no kernel file: add its stem to sources_ in init_unpickled."
            )
        files = {kernel_sources.find(f"{stem}.cl", folders): self.sources_.get(stem, {}) for stem in stems}
        source = kernel_sources.assemble(files, macros, real)
        built = self.device.build(source)
        self.program_ = Program(self.device, built, real, list(arguments.values()), self.name, source)
        if not self.device.shared.compiler.builds_in_background(source):
            self.program_.wait()  # An error in a user's kernel is raised here, in the unit's own ocl_init.
        return self.program_

    def get_kernel(self, name: str) -> Kernel:
        """Return a kernel of the program that was built last."""
        if self.program_ is None:
            raise KernelBuildError(f"{self} asks for the kernel {name!r} before calling build_program.")
        return self.program_.kernel(name)

    def assign_kernel(self, name: str) -> Kernel:
        """Make `name` the kernel that `set_args` and `execute_kernel` mean by default."""
        self._kernel_ = self.get_kernel(name)
        return self._kernel_

    def set_arg(self, index: int, arg: Any, kernel: Kernel | None = None) -> None:
        """Bind one argument; see `Kernel` for the types."""
        self._kernel_or_default(kernel).set_arg(index, arg)

    def set_args(self, *args: Any, kernel: Kernel | None = None) -> None:
        """Bind a kernel's arguments, from the first on."""
        index = 0
        for arg in args:
            if isinstance(arg, _Skip):
                index += arg.argument_count
            else:
                self.set_arg(index, arg, kernel)
                index += 1

    @staticmethod
    def skip_args(count: int = 1) -> Any:
        """Return an argument for `set_args` that leaves `count` of the kernel's arguments as they are."""
        return _Skip(count)

    def execute_kernel(
        self,
        global_size: Sequence[int],
        local_size: Sequence[int] | None = None,
        kernel: Kernel | None = None,
        need_event: bool = False,
    ) -> Any:
        """Queue a launch with the bound arguments."""
        event = self._kernel_or_default(kernel).over(global_size, local_size)()
        return event if need_event else None

    def _kernel_or_default(self, kernel: Kernel | None) -> Kernel:
        if (kernel := kernel or self._kernel_) is None:
            raise KernelBuildError(f"{self} has no default kernel: call assign_kernel, or pass kernel=.")
        return kernel

    def program_dtype(self, dtype: DTypeLike | None) -> np.dtype:
        """Return the type that kernels compute in: `dtype`, or by default the precision of the input."""
        if dtype is None:
            source = getattr(self, "input", None)
            if isinstance(source, Array) and source and source.dtype.name in _VALUE_TYPES:
                dtype = precision_of(source.dtype)
            else:
                dtype = default_dtype()
        real = np.dtype(_PRECISIONS.get(dtype, dtype) if isinstance(dtype, str) else dtype)
        if real.char not in "fd":
            raise BadFormatError(f"{self} computes in float32 or float64, not in {real}.")
        if real == np.float64 and not self.device.has_float64:
            raise DeviceError(
                f"{self} was given float64, which {self.device.name} lacks. Use float32 or NumPy."
            )
        return real

    def before_initialize(self, device: Device | None = None, *args: Any, **kwargs: Any) -> None:
        super().before_initialize()
        self._device_ = NumpyDevice() if self.force_numpy else device_from(device or self._device_)
        if self._device_.backend != "ocl":
            self.verify_interface(INumpyUnit)
            return
        remedy = "To run it on the host within an OpenCL net, give it force_numpy=True."
        if INumpyUnit.providedBy(self) and not IOpenCLUnit.providedBy(self):
            raise InterfaceError(f"{self} has no OpenCL form: write its ocl_init and ocl_run. {remedy}")
        self.verify_interface(IOpenCLUnit)
        if _overrides_only_numpy_run(type(self)):
            self.warning("%s has a numpy_run of its own, which OpenCL does not run. %s", self, remedy)

    def after_initialize(self) -> None:
        super().after_initialize()
        if self.device.can_run and not self.awaits_plan_:
            self.init_backend()

    def init_backend(self) -> None:
        """Call ``numpy_init`` or ``ocl_init``, whichever suits the device."""
        getattr(self, f"{self.device.backend}_init")()

    def _backend_run_(self) -> None:
        # The method is looked up each time. Storing it would make a reference cycle, and the unit's memory
        # would then be freed only by the garbage collector.
        run = self.ocl_run if self._device_.backend == "ocl" else self.numpy_run  # type: ignore[attr-defined]
        if self.wrapper_ is not None:
            run = functools.partial(self.wrapper_, self, run)
        if (arena := self.arena_) is None:
            return run()
        arena.is_open = True  # Arrays in the arena refuse access while none of its units is running.
        try:
            return run()
        finally:
            arena.is_open = False


class AcceleratedWorkflow(Workflow):
    """A workflow that gives one device to all its units, and waits for it at the end of a run."""

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self._device_: Any = None

    @property
    def device(self) -> Any:
        return self._device_

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        self._device_ = device_from(device or self._device_)
        return super().initialize(device=self._device_, **kwargs)

    def after_initialize(self) -> None:
        super().after_initialize()
        if self._device_ is not None:
            self._device_.finish_builds()

    def on_workflow_finished(self) -> None:
        if self.is_main:
            self.device.sync()
        super().on_workflow_finished()


def _overrides_only_numpy_run(cls: type) -> bool:
    """Return whether a subclass has changed the NumPy definition, and left the kernels as they were."""
    owner = next(base for base in cls.__mro__ if "ocl_run" in vars(base) or "ocl_init" in vars(base))
    if not hasattr(owner, "numpy_run"):
        return False
    return not any(still_holds(cls, name, "numpy_run") for name in ("ocl_run", "ocl_init"))


def _should_specialise(elements: int) -> bool:
    """Return whether a kernel that handles so many `elements` gets its sizes compiled in."""
    thresholds = {"auto": _MIN_ELEMENTS_TO_SPECIALISE, "always": 1, "never": math.inf}
    choice = root.common.engine.specialise
    if choice not in thresholds:
        raise ConfigError(
            f"root.common.engine.specialise cannot be {choice!r}. {nearest_hint(choice, thresholds)}"
        )
    return elements >= thresholds[choice]


def _kernel_folders(cls: type) -> list[Path]:
    """Return the folders of the modules that define `cls` and its bases, each with its subfolder ``ocl``."""
    folders: list[Path] = []
    for base in cls.__mro__[:-1]:
        if base.__module__.startswith("veles_lite."):  # The package's own folder is searched last anyway.
            continue
        # A method's code knows its file even where the module was never registered, as in a script.
        methods: Iterable[Callable[..., Any]] = filter(inspect.isfunction, vars(base).values())
        files = [
            inspect.unwrap(method).__code__.co_filename
            for method in methods
            if not hasattr(method, "is_generated")  # A generated constructor lies in settings.py.
        ]
        for file in map(Path, dict.fromkeys(files)):
            folder = file.resolve().parent if file.is_file() else Path.cwd()
            folders += [folder, folder / "ocl"]
    return list(dict.fromkeys(folders))
