from veles_lite.snapshots.trained import ending_at, feature_layer  # noqa: F401
