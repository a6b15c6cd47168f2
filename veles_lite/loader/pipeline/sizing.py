from veles_lite.loader.pipeline.chain import at_input_size  # noqa: F401
