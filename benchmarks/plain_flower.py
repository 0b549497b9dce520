"""What one would write without fedsmear: a Flower app on Ray, and a bare loop, for the same model and steps.

usage: plain_flower.py flower|bare CELLS SPLITS.csv
"""

import csv
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import fedsmear  # noqa: F401 (for its offline switches alone)

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import timm
import torch
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

from fedsmear.machine import reuse_freed_memory, usable_cores
from fedsmear.models.small_maps import SmallMaps

ROUNDS, STEPS, BATCH, RATE, SIZE, LABS = 4, 11, 64, 3e-4, 64, 5
Rows = dict[tuple[str, str], list[int]]


def cells(root: str, splits: str) -> tuple[datasets.ImageFolder, Rows]:
    steps = [
        transforms.Resize((SIZE, SIZE)),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    folder, rows = datasets.ImageFolder(root, transforms.Compose(steps)), defaultdict(list)
    number = {Path(path).name: index for index, (path, _) in enumerate(folder.samples)}
    with Path(splits).open() as file:
        for row in csv.DictReader(file):
            rows[row["lab"], row["split"]].append(number[Path(row["path"]).name])
    return folder, rows


def new_model(pretrained: bool = False) -> torch.nn.Module:
    return timm.create_model("resnet18", pretrained=pretrained, num_classes=2)


def train(model: torch.nn.Module, batches: Iterator[Any], steps: int, tuned: bool = False) -> None:
    kernels = SmallMaps if tuned else nullcontext
    optimiser = torch.optim.AdamW(model.train().parameters(), RATE, fused=tuned)
    for images, labels in islice(batches, steps):
        with torch.autocast("cpu", enabled=tuned and torch.cpu._is_avx512_bf16_supported()), kernels():
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()


def run_flower(root: str, splits: str) -> None:
    from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import Grid, ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    client, server = ClientApp(), ServerApp()

    def unpack(message: Message, context: Context, split: str) -> tuple[torch.nn.Module, DataLoader]:
        model, (folder, rows) = new_model(), cells(root, splits)
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        own = Subset(folder, rows[f"lab {int(context.node_config['partition-id']) + 1}", split])
        return model, DataLoader(own, BATCH, shuffle=split == "train")

    @client.train()
    def fit(message: Message, context: Context) -> Message:
        model, loader = unpack(message, context, "train")
        train(model, iter(loader), STEPS)
        content = {
            "arrays": ArrayRecord(model.state_dict()),
            "metrics": MetricRecord({"num-examples": len(loader.dataset)}),
        }
        return Message(RecordDict(content), reply_to=message)

    @client.evaluate()
    def score(message: Message, context: Context) -> Message:
        model, loader = unpack(message, context, str(message.content["config"]["split"]))
        with torch.no_grad():
            right = sum(int((model.eval()(images).argmax(1) == labels).sum()) for images, labels in loader)
        figures = {"accuracy": right / len(loader.dataset), "num-examples": len(loader.dataset)}
        return Message(RecordDict({"metrics": MetricRecord(figures)}), reply_to=message)

    @server.main()
    def coordinate(grid: Grid, context: Context) -> None:
        everyone = {"min_train_nodes": LABS, "min_evaluate_nodes": LABS, "min_available_nodes": LABS}
        start = ArrayRecord(weights)
        trained = FedAvg(**everyone).start(grid, start, ROUNDS, evaluate_config=ConfigRecord({"split": "validation"}))
        tester = FedAvg(**everyone)
        replies = grid.send_and_receive(
            tester.configure_evaluate(1, trained.arrays, ConfigRecord({"split": "test"}), grid)
        )
        print(tester.aggregate_evaluate(1, replies)["accuracy"])

    weights = new_model(pretrained=True).state_dict()
    with tempfile.TemporaryDirectory() as home:  # so that Ray asks no cloud metadata address
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ |= {"HOME": home, "RAY_ADDRESS": "local"}
        run_simulation(server, client, LABS, backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0}})


def run_bare() -> None:
    """Only the steps, with all of fedsmear's tuning, on images in memory, one model a core. Prints their seconds."""
    reuse_freed_memory()
    batch = (torch.randn(BATCH, 3, SIZE, SIZE).contiguous(memory_format=torch.channels_last), torch.arange(BATCH) % 2)
    models = [new_model().to(memory_format=torch.channels_last) for _ in range(usable_cores())]

    def share(model: torch.nn.Module) -> None:
        torch.get_num_threads()
        torch.set_num_threads(1)
        train(model, iter(lambda: batch, None), ROUNDS * STEPS * LABS // len(models), tuned=True)

    started = time.perf_counter()
    list(ThreadPoolExecutor(len(models)).map(share, models))
    print(time.perf_counter() - started)


if __name__ == "__main__":
    run_flower(*sys.argv[2:]) if sys.argv[1] == "flower" else run_bare()
