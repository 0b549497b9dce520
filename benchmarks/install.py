"""The last commit, installed in each way of docs/install.md: sizes, the demo's time, and that it runs elsewhere.

It needs git, make, unshare and micromamba, and 10 GB of disk. Each part deletes its environment.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path

from common import Targets

PROJECT = Path(__file__).resolve().parents[1]
# conda-forge's other CPU build has MKL in place of OpenBLAS, and is larger.
CONDA = ("python=3.11", "pip", "pytorch=2.13=cpu_generic*", "torchvision=0.28=cpu*")
OUTSIDE = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")}


def run(*words: object, at: Path) -> None:
    done = subprocess.run(list(map(str, words)), cwd=at, env=OUTSIDE, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, words))} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")


def megabytes(folder: Path) -> float:
    """The files' sizes, with a file that has several names counted once."""
    return int(subprocess.check_output(["du", "-sb", folder]).split()[0]) / 1e6


def demo(*fedsmear: object, at: Path, name: str, patients: int = 60, settings: str = "preset=demo") -> None:
    """The commands of `make demo`, which fails unless they give a report and a row for every image."""
    run(*fedsmear, "data", "synthetic", f"{name}/smears", "--patients", patients, at=at)
    run(*fedsmear, "simulate", *settings.split(), f"data.root={name}/smears", f"out={name}/run", at=at)
    predict(*fedsmear, at=at, name=name)
    assert (at / name / "run/report.html").exists()


def predict(*fedsmear: object, at: Path, name: str) -> None:
    run(*fedsmear, "predict", f"{name}/run/model", f"{name}/smears", "--out", f"{name}/cells.csv", "--force", at=at)
    rows = (at / name / "cells.csv").read_text().splitlines()
    assert len(rows) - 1 == len(list((at / name / "smears").rglob("*.png"))) > 0


def clone(targets: Targets, out: Path) -> None:
    """The README's first command, and its model in the install that only predicts."""
    run("make", ".venv/product", f"PYTHON={sys.executable}", at=out / "clone")
    started = time.monotonic()
    run("make", "demo", at=out / "clone")
    targets.at_most("`make demo` after pip ends, with compiling, seconds", time.monotonic() - started, 180)
    build = next(out.glob("clone/.venv/lib/*/site-packages/torch-*")).stem
    print(f"Its environment, with {build}: {megabytes(out / 'clone/.venv'):.0f} MB", flush=True)
    shutil.rmtree(out / "clone/.venv")
    run("make", "install-predict", f"PYTHON={sys.executable}", at=out / "clone")
    predict(out / "clone/.venv-predict/bin/fedsmear", at=out, name=str(next(out.glob("clone/runs/demo-*"))))
    targets.at_most("`make install-predict`, MB", megabytes(out / "clone/.venv-predict"), 400)
    shutil.rmtree(out / "clone/.venv-predict")


def carried(_: Targets, out: Path) -> None:
    """From wheels and weights, with no network and an empty home. Then from a git URL."""
    pip, fedsmear, home = (out / "env/bin/python", "-m", "pip"), out / "env/bin/fedsmear", out / "home"
    offline = ("unshare", "-rn", "env", "-i", f"HOME={home}", f"PATH={os.defpath}", "PIP_CONFIG_FILE=/dev/null")
    run(sys.executable, "-m", "pip", "wheel", "--wheel-dir", "wheels", "./clone", at=out)
    run(sys.executable, "-m", "fedsmear", "weights", home / ".fedsmear/weights", at=out / "clone")
    run(*offline, sys.executable, "-m", "venv", "env", at=out)
    run(*offline, *pip, "install", "--no-compile", "--no-index", "--find-links", "wheels", "fedsmear", at=out)
    shutil.rmtree(out / "wheels")
    demo(*offline, fedsmear, at=out, name="offline", patients=18, settings="labs=3 train.rounds=1")
    print("With no network: the install, a round of the default study and `predict` run", flush=True)
    demo(fedsmear, at=out, name="wheel")
    print("From the wheel: the demo and `predict` run", flush=True)
    run(*pip, "uninstall", "--yes", "fedsmear", at=out)
    run(*pip, "install", f"git+{(out / 'clone').as_uri()}", at=out)
    demo(fedsmear, at=out, name="git")
    print("From a git URL: the demo and `predict` run", flush=True)
    shutil.rmtree(out / "env")


def conda(targets: Targets, out: Path) -> None:
    """With conda-forge's CPU build, which is a release behind our range, so that pip is given the rest by name."""
    project = tomllib.loads((out / "clone/pyproject.toml").read_text())["project"]
    prefix, micromamba = out / "conda", ("micromamba", "--yes", "--root-prefix", out / "mamba")
    install = (prefix / "bin/python", "-m", "pip", "install", "--no-compile")
    run(*micromamba, "create", "--prefix", prefix, "--channel", "conda-forge", *CONDA[:2], at=out)
    python = megabytes(prefix)
    run(*micromamba, "install", "--prefix", prefix, "--channel", "conda-forge", *CONDA, at=out)
    run(*install, *(each for each in project["dependencies"] if not re.match(r"torch(vision)?\b", each)), at=out)
    run(*install, "--no-deps", "./clone", at=out)
    demo(prefix / "bin/fedsmear", at=out, name="cpu")
    targets.at_most(f"the CPU environment, without Python's own {python:.0f}, MB", megabytes(prefix) - python, 2000)
    run(*install, *(each for extra in project["optional-dependencies"].values() for each in extra), at=out)
    print(f"With every extra and the development tools: {megabytes(prefix) - python:.0f} MB", flush=True)
    shutil.rmtree(prefix)
    shutil.rmtree(out / "mamba")


PARTS = {part.__name__: part for part in (clone, carried, conda)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    given, all_targets = parser.parse_args(), Targets()
    given.out.mkdir(parents=True)
    OUTSIDE.setdefault("FEDSMEAR_TORCH", "default")  # the larger build, and the slower to compile and to load
    run("git", "clone", PROJECT, "clone", at=given.out)
    for name in given.only:
        PARTS[name](all_targets, given.out.resolve())
    all_targets.exit()
