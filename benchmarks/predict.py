"""`fedsmear predict` on one cell and on 6,000, beside a bare ONNX Runtime loop, and in int8. About 3 minutes.

RUN is a finished default study of DATA, which is nih-cells. The 6,000 cells begin with all of its test cells.
"""

import argparse
import csv
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from common import COMMAND, Targets

import fedsmear  # noqa: F401 (it switches off telemetry, for the bare loop too)

# What a user would write from the model card: threads decode, while ONNX Runtime has all cores for a batch.
BARE = """
import csv, sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
import numpy as np, onnxruntime
from PIL import Image

session, files = onnxruntime.InferenceSession(sys.argv[1]), sorted(Path(sys.argv[2]).iterdir())
size = session.get_inputs()[0].shape[1]

def read(file):
    return np.asarray(Image.open(file).convert("RGB").resize((size, size), Image.Resampling.BILINEAR))

with ThreadPoolExecutor(2) as pool, open(sys.argv[3], "w", newline="") as out:
    images, rows = pool.map(read, files), []
    while batch := list(islice(images, 32)):
        rows += session.run(None, {"pixels": np.stack(batch)})[0].tolist()
    csv.writer(out).writerows([file, *row] for file, row in zip(files, rows))
"""


def timed(*command: object) -> dict[str, float]:
    """A command's seconds from start to finish, its CPU seconds and its peak memory."""
    started = time.monotonic()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    said = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(said.decode())
    return {"seconds": time.monotonic() - started, "cpu": usage.ru_utime + usage.ru_stime, "mb": usage.ru_maxrss / 1e3}


def rows_of(file: Path) -> list[dict[str, str]]:
    with file.open(newline="") as lines:
        return list(csv.DictReader(lines))


def linked(rows: list[dict[str, str]], data: Path, folder: Path) -> Path:
    """A folder of these images. The two classes have some file names in common."""
    folder.mkdir()
    for row in rows:
        shutil.copy(data / row["path"], folder / name_of(row))
    return folder


def name_of(row: dict[str, str]) -> str:
    return Path(row["path"]).with_stem(f"{Path(row['path']).stem}_{row['label'][0]}").name


def balanced_accuracy(predictions: Path, rows: list[dict[str, str]]) -> float:
    called = {Path(row["path"]).name: row["label"] for row in rows_of(predictions)}
    classes = ([row for row in rows if row["label"] == name] for name in {row["label"] for row in rows})
    return 100 * statistics.mean(
        statistics.mean(called[name_of(row)] == row["label"] for row in own) for own in classes
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "run", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--cells", type=int, default=6000)
    given, targets, results = parser.parse_args(), Targets(), {}
    (out := given.out).mkdir(parents=True)

    def note(name: str, figures: dict[str, float]) -> dict[str, float]:
        results[name] = figures
        (out / "results.json").write_text(json.dumps(results, indent=1))
        print(f"{name}: " + ", ".join(f"{value:.4g} {unit}" for unit, value in figures.items()), flush=True)
        return figures

    def predict(model: Path, images: Path, name: str) -> dict[str, float]:
        return timed(*COMMAND, "predict", model, images, "--out", out / f"{name}.csv", "--force")

    model, listed = given.run / "model", rows_of(given.run / "splits.csv")
    if not (model / "model.onnx").exists():
        timed(*COMMAND, "convert", model, "--out", model := out / "model")
    chosen = sorted(listed, key=lambda row: (row["split"] != "test", row["patient"]))[: given.cells]
    cells, tested = linked(chosen, given.data, out / "cells"), [row for row in chosen if row["split"] == "test"]
    training = linked([row for row in listed if row["split"] == "train"][::10], given.data, out / "training")
    note("export", timed(*COMMAND, "export", model, "--out", out / "exported"))
    note("export --int8", timed(*COMMAND, "export", model, "--out", out / "int8", "--int8", training))

    tries = [predict(model, cells / name_of(chosen[0]), "one") for _ in range(5)]
    one = note("one cell, the median of five", sorted(tries, key=lambda each: each["seconds"])[2])
    targets.at_most("one cell, seconds", one["seconds"], 1)
    targets.at_most("one cell, MB", one["mb"], 300)

    ours = note(f"{len(chosen):,} cells", predict(model, cells, "full"))
    bare = note(
        "the bare loop", timed(sys.executable, "-c", BARE, out / "exported/model.onnx", cells, out / "bare.csv")
    )
    targets.at_most(
        f"{len(chosen):,} cells, as a multiple of the bare loop's time", ours["seconds"] / bare["seconds"], 1
    )

    note("int8", predict(out / "int8", cells, "int8"))
    for name, folder in (("full", "exported"), ("int8", "int8")):
        size, score = (out / folder / "model.onnx").stat().st_size / 1e6, balanced_accuracy(out / f"{name}.csv", tested)
        note(f"{name}, on {len(tested):,} test cells", {"MB on disk": size, "% balanced accuracy": score})
    pairs = zip(rows_of(out / "full.csv"), rows_of(out / "int8.csv"), strict=True)
    differing = [(own["label"] != other["label"], own["unfamiliar"] != other["unfamiliar"]) for own, other in pairs]
    note("changed by int8", dict(zip(("labels", "marks"), map(sum, zip(*differing, strict=True)), strict=True)))
    targets.exit()


if __name__ == "__main__":
    main()
