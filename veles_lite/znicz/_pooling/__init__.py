"""What the pooling layers share."""

from veles_lite.znicz._pooling import reading  # noqa: F401  It declares its readers.
