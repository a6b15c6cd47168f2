"""Elementwise formulas such as ``x * sigmoid(x)``, which activations, losses and elementwise layers use.

One formula gives the NumPy code, the kernel, the derivatives and the ONNX operators.

Modules:

- `parsing` turns text into the graphs of `terms`, whose functions are defined in `primitives`.
- `derivatives` differentiates terms, and `onnx` exports them.
- `kernels` runs terms on a device, through ``ocl/elementwise/expression.cl``.
- `producers` joins the formulas of neighbouring layers into one.
"""
