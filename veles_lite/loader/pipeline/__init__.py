"""The pipeline of operations between raw samples and the net, like torchvision's transforms.

`operation` has the base class. `conversions`, `geometry` and `normalization` have the built-in operations,
and `kernels` builds their kernels. `chain` completes a user's pipeline, and `stages` plans and runs it.
"""
