"""The built-in translators, each of which expresses a PyTorch operator as ONNX operators or formulas.

A translator gets a `Call`, and then the operator's arguments in the order of PyTorch's schema.
"""
