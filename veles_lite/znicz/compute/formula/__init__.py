"""Elementwise formulas such as ``x * sigmoid(x)``, which activations, losses and elementwise layers use.

One formula gives the NumPy code, the kernel, the derivatives and the ONNX operators.

`parsing` turns text into `terms`, whose functions are the `primitives`. `derivatives` differentiates terms,
`kernels` runs them through ``ocl/elementwise/expression.cl``, and `onnx` exports them. `producers` joins the
formulas of neighbouring layers into one.
"""
