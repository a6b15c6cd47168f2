"""The machinery behind units and Arrays: shared memory, padded sequences and the change of device."""
