"""The optimizer behind the ``Updater`` unit: its `rule`, the `tensors` that it trains, and its `kernels`."""
