"""What ``veles-lite mnist`` does, in PyTorch's fastest mode: ``mnist_pytorch.py IDX_FOLDER [cuda]``."""

import copy
import gzip
import math
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

EPOCHS, BATCH = 6, 64


def read(folder: Path, stem: str, header: int) -> torch.Tensor:
    file = next(folder.glob(f"{stem}*"))
    data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    return torch.tensor(np.frombuffer(data, np.uint8, offset=header))


def read_set(folder: Path, name: str, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    images = read(folder, f"{name}-images", 16).reshape(-1, 1, 28, 28)
    return images.to(device), read(folder, f"{name}-labels", 8).long().to(device)


def main(folder: Path, device: str) -> None:
    torch.manual_seed(0)
    images, labels = read_set(folder, "train", device)
    valid, train = torch.randperm(len(images), device=device).tensor_split([len(images) // 10])
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 5), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 5), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(512, 128), nn.ReLU(inplace=True), nn.Linear(128, 10)),
    ).to(device, memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4, fused=True)
    warmup, steps = len(train) / BATCH / 2, EPOCHS * math.ceil(len(train) / BATCH)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min(1, (step + 1) / warmup) * (1 + math.cos(math.pi * step / steps)) / 2
    )

    @torch.inference_mode()
    def accuracy(images: torch.Tensor, labels: torch.Tensor) -> float:
        guesses = torch.cat([model(batch / 255).argmax(1) for batch in images.split(256)])
        return (guesses == labels).float().mean().item()

    best = -1.0, model.state_dict()
    for _ in range(EPOCHS):
        for rows in train[torch.randperm(len(train), device=device)].split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(
                model(images[rows] / 255), labels[rows], label_smoothing=0.1
            ).backward()
            optimiser.step()
            schedule.step()
        if (score := accuracy(images[valid], labels[valid])) > best[0]:
            best = score, copy.deepcopy(model.state_dict())
        torch.save([model.state_dict(), optimiser.state_dict(), best], "last.pt")
    model.load_state_dict(best[1])
    print(accuracy(*read_set(folder, "t10k", device)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else "cpu")
