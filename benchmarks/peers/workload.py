"""The model, images and steps that every peer is given, in plain PyTorch. It does not import fedsmear.

The environment variables CELLS and SPLITS name the images' folder and a fedsmear run's splits.csv.
"""

import csv
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import islice
from pathlib import Path

import timm
import torch
from PIL import Image
from sizes import BATCH, RATE, SIZE, STEPS
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

CLASSES = ("Parasitized", "Uninfected")
NORMALISE = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
TRANSFORM = transforms.Compose([transforms.Resize((SIZE, SIZE)), transforms.ToTensor(), NORMALISE])
Batches = Iterable[tuple[torch.Tensor, torch.Tensor]]


class Net(torch.nn.Module):
    """ResNet-18 with two classes."""

    def __init__(self, pretrained: bool = True) -> None:
        super().__init__()
        self.layers = timm.create_model("resnet18", pretrained=pretrained, num_classes=len(CLASSES))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.layers(images)


@cache
def _files() -> dict[tuple[str, str], list[tuple[Path, int]]]:
    files = defaultdict(list)
    with Path(os.environ["SPLITS"]).open() as table:
        for row in csv.DictReader(table):
            files[row["lab"], row["split"]].append(
                (Path(os.environ["CELLS"], row["path"]), CLASSES.index(row["label"]))
            )
    return files


class Cells(Dataset):
    """One split at some labs, which are numbered from 0."""

    def __init__(self, split: str, *labs: int) -> None:
        self.files = [each for lab in labs for each in _files()[f"lab {lab + 1}", split]]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.files[index]
        return TRANSFORM(Image.open(path).convert("RGB")), label


def train(model: torch.nn.Module, cells: Cells) -> None:
    """One lab's round."""
    optimiser = torch.optim.AdamW(model.train().parameters(), RATE)
    for images, labels in islice(DataLoader(cells, BATCH, shuffle=True), STEPS):
        functional.cross_entropy(model(images), labels).backward()
        optimiser.step()
        optimiser.zero_grad()


@torch.no_grad()
def right(model: torch.nn.Module, batches: Batches) -> int:
    """How many images the model calls rightly."""
    model.eval()
    return sum(int((model(images).argmax(1) == labels).sum()) for images, labels in batches)


def accuracy(model: torch.nn.Module, cells: Cells) -> float:
    return right(model, DataLoader(cells, BATCH)) / len(cells)


def report(**figures: float) -> None:
    """Leaves the figures for speed.py, in the working folder."""
    Path("figures.json").write_text(json.dumps(figures))
