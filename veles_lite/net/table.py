from veles_lite.net.net import parameter_count  # noqa: F401
