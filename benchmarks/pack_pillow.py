"""What ``veles-lite pack`` does, in a thread for each core: ``pack_pillow.py PHOTOS FILE.npz SIZE``."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

files, size = sorted(Path(sys.argv[1]).glob("train/*/*")), (int(sys.argv[3]),) * 2


def read(file):
    with Image.open(file) as image:
        image.draft("RGB", size)
        return np.asarray(ImageOps.fit(image.convert("RGB"), size, Image.Resampling.BILINEAR))


with ThreadPoolExecutor(os.cpu_count()) as pool:
    np.savez(sys.argv[2], x=list(pool.map(read, files)), y=[file.parent.name for file in files])
