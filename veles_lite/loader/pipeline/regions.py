from veles_lite.loader.pipeline.stages import regions_seen  # noqa: F401
