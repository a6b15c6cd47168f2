"""The built-in readers, each of which adds the layers for one ONNX operator. `builder` explains them.

PyTorch's translators use them too. A few, such as ``Linear`` and ``DropPath``, are not operators of ONNX.
"""
