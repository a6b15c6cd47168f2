"""The rule by which a declaration of a class stops holding for a subclass that computes something else."""

#: The methods that compute a step.
RUN_METHODS = ("run", "numpy_run", "ocl_run")
#: The methods that decide what a unit allocates.
ALLOCATION_METHODS = ("initialize", "allocate_output", "allocate_arrays")
#: All the methods by which a subclass can change what a unit computes.
COMPUTATION = ("__init__", "init_unpickled", "numpy_init", "ocl_init", *ALLOCATION_METHODS, *RUN_METHODS)


def still_holds(cls: type, declaration: str, *methods: str) -> bool:
    """Return whether `cls` has the attribute `declaration`, and no subclass has outdated it.

    A subclass outdates it by overriding one of `methods`, which are by default those of `COMPUTATION`, unless
    it makes the declaration again, or confirms all those of its bases with ``inherited_traits``.
    """
    for base in cls.__mro__:
        own = vars(base)
        if declaration in own:
            return True
        if getattr(own.get("TRAITS"), "changes", None) is not None:
            return hasattr(cls, declaration)
        if any(name in own and not hasattr(own[name], "is_generated") for name in methods or COMPUTATION):
            return False
    return False
