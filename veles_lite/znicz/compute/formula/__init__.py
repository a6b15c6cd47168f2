"""Formulas of single values, which become NumPy code, kernels, derivatives and ONNX operators.

`parsing` turns text into `terms` over the functions in `primitives`. `derivatives` differentiates terms,
`kernels` puts them into ``expression.cl``, and `layers` has the units that run them. `operators` reads
other models' elementwise operators as formulas.
"""
