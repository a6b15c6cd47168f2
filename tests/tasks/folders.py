"""Writes small data sets of images."""

import numpy as np
from PIL import Image

COLOURS = np.uint8([[0, 0, 0], [0, 128, 255], [200, 30, 30]])


def _with_palette(mask, shift=0):
    image = Image.fromarray((mask + np.uint8(shift)) % 3)
    image.putpalette(np.roll(COLOURS, shift, 0).tobytes())
    return image


#: For each kind of mask: how many classes it holds, and its image.
SAVERS = {
    "0 and 255": (2, lambda mask: Image.fromarray(mask * 255)),
    "one bit": (2, lambda mask: Image.fromarray(mask > 0)),
    "grey as colour": (2, lambda mask: Image.fromarray(mask * 255).convert("RGB")),
    "jpeg": (2, lambda mask: Image.fromarray(mask * 255)),
    "black on a clear layer": (2, lambda mask: Image.fromarray(np.dstack([0 * mask] * 3 + [mask * 255]))),
    "indexed": (3, Image.fromarray),
    "three greys": (3, lambda mask: Image.fromarray(np.uint8([0, 128, 255])[mask])),
    "16 bits": (3, lambda mask: Image.fromarray(mask.astype(np.uint16) * 1000)),
    "palette": (3, _with_palette),
    "colour": (3, lambda mask: Image.fromarray(COLOURS[mask])),
    "a palette for each file": (3, lambda mask: _with_palette(mask, mask.argmax() % 3)),
}


def scene(rng, classes, size=(16, 20)):
    """A noisy image of coloured boxes, and its mask."""
    mask = np.zeros(size, np.uint8)
    for label in range(1, classes):
        top, left = (rng.integers(0, side // 2) for side in size)
        mask[top : top + size[0] // (1 + label), left : left + size[1] // 2] = label
    return (COLOURS[mask] * 0.7 + rng.integers(0, 70, (*size, 3))).astype(np.uint8), mask


def write_masks(folder, kind="0 and 255", count=8, seed=0, image="images/{n}.png", mask="masks/{n}.png"):
    """Returns the masks' classes, in the order of their files."""
    rng, (classes, saver), masks = np.random.default_rng(seed), SAVERS[kind], {}
    mask = mask.replace(".png", ".jpg") if kind == "jpeg" else mask
    for n in range(count):
        pixels, masks[str(n)] = scene(rng, classes)
        for name, content in ((image, Image.fromarray(pixels)), (mask, saver(masks[str(n)]))):
            (path := folder / name.format(n=n)).parent.mkdir(parents=True, exist_ok=True)
            content.save(path)
    return np.array([masks[name] for name in sorted(masks)])


def write_table(path, columns, count=60):
    """Images that are red, blue, both or neither. `columns` makes each cell from the two truths."""
    rng, lines = np.random.default_rng(len(path.name)), [",".join(["file", *columns])]
    (path.parent / "images").mkdir(parents=True, exist_ok=True)
    for n in range(count):
        red, blue = bool(n & 1), bool(n & 2)
        pixels = rng.integers(0, 90, (8, 8, 3)) + 150 * np.array([red, 0, blue])
        Image.fromarray(pixels.astype(np.uint8)).save(path.parent / (name := f"images/{path.stem}{n}.png"))
        lines.append(",".join([name, *(str(cell(red, blue)) for cell in columns.values())]))
    path.write_text("\n".join(lines) + "\n")
