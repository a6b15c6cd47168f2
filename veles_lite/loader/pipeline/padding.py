from veles_lite.loader.pipeline.chain import describe_steps  # noqa: F401
