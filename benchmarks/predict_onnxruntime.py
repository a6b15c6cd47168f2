"""What ``veles-lite predict`` does with timm's ResNet-18: ``predict_onnxruntime.py NET.onnx PHOTOS...``."""

import sys

import numpy as np
import onnxruntime
from PIL import Image

SCALED, SIDE = 235, 224
MEAN, STD = 255 * np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])

session = onnxruntime.InferenceSession(sys.argv[1])
for path in sys.argv[2:]:
    image = Image.open(path)
    image.draft("RGB", (SCALED, SCALED))
    width, height = (SCALED * side // min(image.size) for side in image.size)
    left, top = round((width - SIDE) / 2), round((height - SIDE) / 2)
    image = image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC)
    pixels = (np.asarray(image.crop((left, top, left + SIDE, top + SIDE)), np.float32) - MEAN) / STD
    (logits,) = session.run(None, {"images": pixels.transpose(2, 0, 1)[None]})[0]
    print(path, logits.argmax(), 1 / np.exp(logits - logits.max()).sum())
