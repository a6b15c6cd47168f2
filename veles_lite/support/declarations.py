"""Decides whether a subclass may rely on what a base class has declared about its computation.

A class may declare, for example, that its kernels can be fused. If a subclass overrides ``numpy_run``, it may
compute something else, so that declaration must not be inherited silently.
"""

#: The methods that compute a step.
RUN_METHODS = ("run", "numpy_run", "ocl_run")
#: The methods that decide what a unit allocates.
ALLOCATION_METHODS = ("initialize", "allocate_output", "allocate_arrays")
#: All the methods by which a subclass can change what a unit computes.
COMPUTATION = ("__init__", "init_unpickled", "numpy_init", "ocl_init", *ALLOCATION_METHODS, *RUN_METHODS)


def still_holds(cls: type, declaration: str, *methods: str) -> bool:
    """Return whether `cls` has the attribute `declaration`, and no subclass has invalidated it.

    A subclass invalidates it by overriding one of `methods`, by default those in `COMPUTATION`. It can
    prevent that by repeating the declaration, or by setting ``TRAITS = inherited_traits()``.
    """
    for base in cls.__mro__:
        attributes = vars(base)
        if declaration in attributes:
            return True
        uses_inherited_traits = getattr(attributes.get("TRAITS"), "changes", None) is not None
        if uses_inherited_traits:
            return hasattr(cls, declaration)
        # The constructors that settings.py generates only call the inherited one, so they do not count.
        defined = (attributes[name] for name in methods or COMPUTATION if name in attributes)
        if any(not hasattr(method, "is_generated") for method in defined):
            return False
    return False
