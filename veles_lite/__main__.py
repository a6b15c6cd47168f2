"""``python -m veles_lite``."""

import sys

from veles_lite.cli import main

if __name__ == "__main__":
    sys.exit(main())
