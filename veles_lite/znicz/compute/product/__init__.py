"""The matrix product under convolutional, dense, matmul and recurrent layers.

A convolution has three *passes*. ``forward`` maps images to outputs. ``transposed`` maps outputs back to
images, which gives the input's gradient. ``gradient`` maps images and output errors to the filters'
gradient. A dense layer is a 1x1 convolution, and a transposed convolution swaps the first two passes.
*Errors* are the gradient of the loss with respect to a layer's output. In these modules, ``g`` is a
`Geometry`, and a *tap* is one position in a filter's window.

- `geometry` describes the shapes, and defines the passes in NumPy.
- `spec` describes one pass that a unit needs, and one way to compute it.
- `stages` converts operands for the kernels, and `split_sums` adds up results that come in parts.
- `candidates` ranks the ways to compute a pass. `passes` chooses one of them and builds it.
- `direct`, `winograd` and `depthwise` are the algorithms.
- `direct` writes a pass as tables of offsets (`index_maps`), which `product_cpu` or `product_gpu` runs.
- `deltas` prepares the errors for the two backward passes.
"""
