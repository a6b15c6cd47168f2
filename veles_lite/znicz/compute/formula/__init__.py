"""Elementwise formulas, which become NumPy code, kernels, derivatives and ONNX operators.

`parsing` turns text into `terms`, whose functions are the `primitives`. `derivatives` differentiates terms,
`kernels` runs them through ``ocl/elementwise/expression.cl``, and `onnx` exports them. `producers` joins the
formulas of neighbouring layers into one.
"""
