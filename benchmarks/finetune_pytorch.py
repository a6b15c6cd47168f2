"""What ``veles-lite finetune`` does, in PyTorch: ``finetune_pytorch.py PHOTOS [SIZE [TIMM_MODEL [EPOCHS]]]``.

Our loader serves the images, so that both have the same split, order and mirroring.
"""

import math
import sys

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from veles_lite.backends import NumpyDevice
from veles_lite.importing.hub.libraries import import_torchvision
from veles_lite.loader import TEST, TRAIN, VALID, FileLoader, Normalize

HEAD_SHARE, HEAD_RATE, RATE_PER_WEIGHT = 0.2, 0.01, 0.001


def batches(loader, part, epoch=1):
    for images, labels in loader.batches(part, epoch):
        yield torch.tensor(images).permute(0, 3, 1, 2), torch.tensor(labels)


@torch.no_grad()
def accuracy(model, loader, part):
    model.eval()
    hits = sum((model(x).argmax(1) == y).sum().item() for x, y in batches(loader, part))
    return hits / loader.class_lengths[part]


def main(folder, size=None, name="resnet18.a1_in1k", epochs=10):
    epochs = int(epochs)
    head_epochs = round(HEAD_SHARE * epochs)
    import_torchvision()
    import timm

    torch.manual_seed(0)
    model = timm.create_model(name, pretrained=True)
    config = model.pretrained_cfg
    pipeline = [
        "random_horizontal_flip",
        Normalize(*(255 * np.array(config[key]) for key in ("mean", "std"))),
    ]
    size = int(size) if size else config["input_size"][1:]
    loader = FileLoader(
        None, data_path=folder, image_size=size, channels=3, pipeline=pipeline, minibatch_size=32
    )
    loader.initialize(device=NumpyDevice())

    model.reset_classifier(loader.unique_labels_count)
    head = model.to(memory_format=torch.channels_last).get_classifier()
    torch.nn.init.xavier_uniform_(head.weight)
    torch.nn.init.zeros_(head.bias)
    body = set(model.parameters()) - set(head.parameters())
    rate = RATE_PER_WEIGHT * np.median([w.square().mean().sqrt().item() for w in body if w.ndim in (2, 4)])
    optimizer = torch.optim.AdamW(
        {"params": [tensor], "weight_decay": 0 if key.endswith("bias") else 0.01}
        | ({"peak": rate, "start": head_epochs} if tensor in body else {"peak": HEAD_RATE, "start": 0})
        for key, tensor in model.named_parameters()
    )

    steps = loader.minibatches_per_epoch
    for epoch in range(epochs):
        model.train(epoch >= head_epochs).requires_grad_(epoch >= head_epochs)
        head.requires_grad_()
        for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
            norm.eval()
        for step, (x, y) in enumerate(batches(loader, TRAIN, epoch + 1), epoch * steps):
            for group in optimizer.param_groups:  # An epoch of warm-up, then a cosine.
                done, length = step - (group["start"] + 1) * steps, (epochs - group["start"] - 1) * steps
                factor = (done + 1) / steps + 1 if done < 0 else (1 + math.cos(math.pi * done / length)) / 2
                group["lr"] = group["peak"] * factor
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            optimizer.step()
        print(f"Epoch {epoch + 1}: validation accuracy {accuracy(model, loader, VALID):.2%}", flush=True)
    print(f"Test accuracy: {accuracy(model, loader, TEST):.2%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
