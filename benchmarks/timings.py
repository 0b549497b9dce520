"""Every command and API call, on a small and a ten times larger input: seconds, CPU seconds and peak memory.

It needs Linux. A child's peak memory starts from its parent's, so this process itself loads nothing large.
"""

import argparse
import gc
import json
import multiprocessing
import os
import random
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack, chdir
from importlib import import_module
from pathlib import Path

import psutil
from common import COMMAND, Targets
from timed_rows import ROWS, Row, until

import fedsmear

SIZES = {"small": 1, "large": 10}
CELLS_A_PATIENT, FEWEST_PATIENTS = 16, 30
Figures = dict[str, float]  # seconds, cpu and mb


class Failed(Exception):
    """A row's process has failed. Its log says why."""


def with_needs(titles: list[str]) -> set[str]:
    return {each for title in titles for each in (title, *with_needs([*ROWS[title].needs]))}


def lay_out(source: Path | None, work: Path, images: int, seed: int) -> None:
    """Gives each size's folder `cells` to train on, as many `new` ones of other patients, and facts about them."""
    from fedsmear.data.sources import list_either
    from fedsmear.simulation.synthetic import write_smears

    if not source:
        write_smears(
            source := work / "drawn", -(-2 * SIZES["large"] * images // CELLS_A_PATIENT), CELLS_A_PATIENT, seed=seed
        )
    records, rng = list_either(fedsmear.settings({"data.root": source}).data).records, random.Random(seed)
    patients = sorted({record.patient for record in records if record.patient})
    rng.shuffle(patients)
    for size, times in SIZES.items():
        for name, half in (("new", patients[::2]), ("cells", patients[1::2])):
            chosen = set(half[: max(FEWEST_PATIENTS, len(half) * times // SIZES["large"])])
            theirs = [record for record in records if record.patient in chosen]
            if len(theirs) < times * images:
                sys.exit(f"{source} has too few images with a patient in their names. Lower --images.")
            for record in (theirs := rng.sample(theirs, times * images)):
                (work / size / name / record.label).mkdir(parents=True, exist_ok=True)
                shutil.copy(record.path, work / size / name / record.label)
        classes, first = sorted({record.label for record in theirs}), theirs[0]
        facts = {
            "classes": ",".join(classes),
            "patients": times * images // 24,
            "patient": first.patient,
            "image": f"{first.label}/{first.path.name}",
            "other_class": classes[classes.index(first.label) - 1],
        }
        (work / size / "facts.json").write_text(json.dumps(facts))


class Scene(dict[str, object]):
    """The words that a user would take from the data, or from what earlier commands printed and wrote."""

    def __missing__(self, key: str) -> object:
        if key == "address":
            with socket.create_server(("127.0.0.1", 0)) as probe:
                return f"127.0.0.1:{probe.getsockname()[1]}"
        title, pattern = {
            "lab": ("lab init", r"fingerprint: (.+)"),
            "federation": ("coordinator add-lab", r"fingerprint: (.+)"),
            "model": ("coordinator run", r"Study (\w{16})"),
        }.get(key, ("", ""))
        if title:
            return re.findall(pattern, log_of(title).read_text())[0]
        (asked,) = Path("lab/approvals").glob("*.asked")  # a decision takes it away
        self.update(code=asked.stem[:12], study=asked.read_text())
        return self[key]


def log_of(title: str) -> Path:
    return Path("logs", f"{title}.txt")


def ended(pid: int, started: float) -> Figures:
    """The figures of a child process, once it has ended."""
    _, status, usage = os.wait4(pid, 0)
    if status:
        raise Failed
    return {"seconds": time.monotonic() - started, "cpu": usage.ru_utime + usage.ru_stime, "mb": usage.ru_maxrss / 1e3}


def run_command(row: Row, scene: Scene, servers: ExitStack) -> Figures:
    side = row.name.split()[0]
    words = [*row.name.split(), *(word.format_map(scene) for word in shlex.split(str(row.does)))]
    words += ["--home", side] * (side in ("lab", "coordinator"))
    with log_of(row.title).open("w") as log:
        started = time.monotonic()
        process = subprocess.Popen([*COMMAND, *words], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    servers.callback(process.wait)
    servers.callback(process.terminate)
    if not row.serves:
        return ended(process.pid, started)
    until(lambda: row.serves in log_of(row.title).read_text() or process.poll() is not None)
    if process.returncode is not None:
        raise Failed
    seconds, cpu = time.monotonic() - started, sum(psutil.Process(process.pid).cpu_times()[:4])
    peak = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]
    if not any(row.title in later.needs for later in ROWS.values()):
        process.terminate()
        process.wait()
    return {"seconds": seconds, "cpu": cpu, "mb": int(peak) / 1e3}


def warm_up() -> None:
    """Loads every API name, and the libraries that those load on first use."""
    for name in fedsmear.__all__:
        getattr(fedsmear, name)
    for module in ("torch._dynamo", "sklearn.cluster", "onnx", "matplotlib.figure"):
        import_module(module)
    gc.freeze()  # or a collection in a fork would copy all of this process's pages


def _call(title: str) -> None:
    with log_of(title).open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    ROWS[title].does()


def run_call(title: str, folder: Path) -> Figures:
    """Calls in a fork of this warm process, so that no call inherits another's memory or caches."""
    with chdir(folder):
        started = time.monotonic()
        (fork := multiprocessing.get_context("fork").Process(target=_call, args=(title,))).start()
        return ended(fork.pid, started)


def measure(titles: list[str], warm: Executor) -> Iterator[tuple[str, Figures]]:
    """Runs the rows, and all that they need, in the present folder. What needs a failed row is left out."""
    scene, wanted, done = Scene(json.loads(Path("facts.json").read_text())), with_needs(titles), set()
    Path("logs").mkdir()
    with ExitStack() as servers:
        for title, row in ROWS.items():
            if title not in wanted or not done.issuperset(row.needs):
                continue
            try:
                if callable(row.does):
                    figures = warm.submit(run_call, title, Path.cwd()).result()
                else:
                    figures = run_command(row, scene, servers)
            except Failed:
                print(f"`{title}` FAILED:", log_of(title).read_text()[-1000:], sep="\n", flush=True)
                continue
            done.add(title)
            if title in titles:
                yield title, figures


def table(found: dict[str, dict[str, Figures]]) -> str:
    lines = ["| | seconds | CPU | MB | 10x: seconds | CPU | MB |", "|---" * 7 + "|"]
    for row in (row for title, row in ROWS.items() if title in found):
        cells = [
            "{seconds:.2f} | {cpu:.2f} | {mb:,.0f}".format_map(own) if (own := found[row.title].get(size)) else "| |"
            for size in SIZES
        ]
        lines.append(f"| `{row.name}`{row.title.removeprefix(row.name)} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def judge(targets: Targets, found: dict[str, dict[str, Figures]]) -> None:
    """Holds the worst row of each kind against its target."""

    def worst(what: str, figures: dict[str, float], most: float) -> None:
        if figures:
            targets.at_most(f"{what}, of `{max(figures, key=figures.get)}`", max(figures.values()), most)

    quick = {title: own["small"]["seconds"] for title, own in found.items() if ROWS[title].quick}
    worst("most seconds without a network", quick, 1)
    both = {title: own for title, own in found.items() if len(own) == len(SIZES)}
    for figure, words, most in (("cpu", "CPU time", 10), ("mb", "peak memory", 2)):
        growth = {title: own["large"][figure] / own["small"][figure] for title, own in both.items()}
        worst(f"greatest growth in {words}", growth, most)


def main() -> None:
    rows = [row for row in ROWS.values() if row.timed]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for timings.md, which gains each row as it comes")
    parser.add_argument("--data", type=Path, help="class folders of cells, with patients in their names; else drawn")
    parser.add_argument("--seed", type=int, default=0, help="draws or chooses the images")
    parser.add_argument("--images", type=int, default=480, help="of the small input; default: 480")
    names = sorted({row.name for row in rows})
    parser.add_argument("--only", nargs="+", metavar="NAME", choices=names, help="the other rows in OUT are kept")
    given, targets, started = parser.parse_args(), Targets(), time.monotonic()
    rows, out = [row for row in rows if row.name in (given.only or names)], given.out.resolve()
    work, saved, missing = out / "timings-work", out / "timings.json", 0
    found = json.loads(saved.read_text()) if given.only and saved.exists() else {}
    shutil.rmtree(work, ignore_errors=True)
    os.environ["NO_PROXY"] = "127.0.0.1"
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), warm_up) as warm:
        warm.submit(lay_out, given.data and given.data.resolve(), work, given.images, given.seed).result()
        for size in SIZES:
            titles = [row.title for row in rows if row.grows or size == "small"]
            missing += len(titles)
            with chdir(work / size):
                for title, own in measure(titles, warm):
                    print(
                        f"{title}, {size}: {own['seconds']:.2f} s, {own['cpu']:.2f} CPU s, {own['mb']:.0f} MB",
                        flush=True,
                    )
                    found.setdefault(title, {})[size], missing = own, missing - 1
                    saved.write_text(json.dumps(found, indent=1))
                    (out / "timings.md").write_text(table(found))
    print(table(found))
    judge(targets, found)
    targets.at_most("timings that failed", missing, 0)
    targets.at_most("minutes in all", (time.monotonic() - started) / 60, 9)
    targets.exit()


if __name__ == "__main__":
    main()
