"""The three passes of a convolution, which also serve dense and transposed layers.

``forward`` maps images to outputs, ``transposed`` maps outputs back to images, and ``gradient`` maps
images and output errors to the filters' gradient. `reference` defines them in NumPy; `passes` builds
them from kernels, by the algorithm that `candidates` ranks first.
`matrices` puts the product of two values on the same kernels.
"""
