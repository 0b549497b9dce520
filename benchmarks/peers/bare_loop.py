"""The same reading, steps, validation and test with no federation: a model to each core, and fedsmear's kernel tuning.

usage: bare_loop.py float32|bfloat16
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sizes import BATCH, LABS, RATE, ROUNDS, SIZE, STEPS
from workload import NORMALISE, Cells, Net, report, right

from fedsmear.machine import reuse_freed_memory, usable_cores
from fedsmear.models.cpu_kernels import CpuKernels


def decode(path: Path) -> np.ndarray:
    return np.asarray(Image.open(path).convert("RGB").resize((SIZE, SIZE), Image.Resampling.BILINEAR))


def main(low_precision: bool) -> None:
    reuse_freed_memory()
    cores, splits = usable_cores(), {}
    with get_context("fork").Pool(cores) as pool:
        for split in ("train", "validation", "test"):
            paths, labels = zip(*Cells(split, *range(LABS)).files, strict=True)
            splits[split] = torch.from_numpy(np.stack(pool.map(decode, paths))), torch.tensor(labels)
    start = Net().to(memory_format=torch.channels_last)

    def batch(split: str, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        pixels, labels = splits[split]
        return NORMALISE(pixels[rows].permute(0, 3, 1, 2) / 255), labels[rows]

    def score(model: Net, split: str, core: int, low: bool) -> int:
        rows = torch.arange(core, len(splits[split][1]), cores)
        with torch.autocast("cpu", enabled=low), CpuKernels():
            return right(model, (batch(split, own) for own in rows.split(BATCH)))

    def share(core: int) -> tuple[int, float]:
        """Its right answers in the test, and the seconds of its steps."""
        torch.get_num_threads()
        torch.set_num_threads(1)
        model, seconds = deepcopy(start), 0.0
        optimiser = torch.optim.AdamW(model.parameters(), RATE, fused=True)
        for number in range(ROUNDS):
            started = time.perf_counter()
            for _ in range((core + number) % cores, LABS * STEPS, cores):
                images, labels = batch("train", torch.randint(len(splits["train"][1]), (BATCH,)))
                with torch.autocast("cpu", enabled=low_precision), CpuKernels():
                    loss = torch.nn.functional.cross_entropy(model.train()(images), labels)
                loss.backward()
                optimiser.step()
                optimiser.zero_grad()
            seconds += time.perf_counter() - started
            score(model, "validation", core, low_precision)
        return score(model, "test", core, False), seconds  # a model is tested as it will be used, in float32

    correct, seconds = zip(*ThreadPoolExecutor(cores).map(share, range(cores)), strict=True)
    report(accuracy=sum(correct) / len(splits["test"][1]), steps=max(seconds))


if __name__ == "__main__":
    main(sys.argv[1] == "bfloat16")
