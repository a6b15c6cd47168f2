"""The matrix product under convolutional, dense, matmul and recurrent layers.

A convolution has three *passes*:

- ``"forward"`` computes the outputs from the images and the weights.
- ``"transposed"`` computes the input's gradient from the errors and the weights.
- ``"gradient"`` computes the weights' gradient from the images and the errors.

*Errors* are the gradient of the loss with respect to a layer's output. A dense layer is a 1x1 convolution,
and a transposed convolution swaps the first two passes. The weights are a matrix with a row for each filter.
"Reading a kernel" in ``docs/devices.rst`` defines *tap*, *depth*, *panel* and the other terms.

Modules:

- `geometry` describes the shapes, and defines the passes in NumPy. The variable ``g`` is always a `Geometry`.
- `spec` describes one pass that a unit needs, and one way to compute it.
- `candidates` ranks the ways to compute a pass. `passes` chooses one of them and builds it.
- `direct`, `winograd` and `depthwise` are the algorithms. `depthwise_lines` has the last one's CPU kernels.
- `direct` writes a pass as tables of offsets (`index_maps`), which `product_cpu` or `product_gpu` runs.
- `stacks` multiplies the matmul layer's matrices in the same way.
- `pairs` knows the instructions with which `product_cpu` multiplies in 16 bits.
- `stages` converts operands for the kernels, and `split_sums` adds up results that come in parts.
- `deltas` prepares the errors for the two backward passes.
"""
