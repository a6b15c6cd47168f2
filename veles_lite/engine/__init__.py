"""Internals of units and Arrays: the arena, padded sequences, finding units, and the change of device."""
