"""The wheel, built from the sdist, holds every file, and runs the whole job from another folder, offline."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import TINY, read_csv

pytestmark = pytest.mark.slow

PROJECT = Path(__file__).parents[1]
SCRIPT = """
import sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print("NETWORK", arguments)
        raise RuntimeError(event)

sys.addaudithook(watch)
import fedsmear
from fedsmear.cli.main import main

print(fedsmear.__file__)
sys.exit(main(["simulate", *sys.argv[2:], "out=run"]) or main(["predict", "run/model", sys.argv[1]]))
"""


def package_files(root):
    files = (path for path in root.glob("fedsmear/**/[!.]*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(root) for path in files}


def test_the_wheel_runs_offline_from_another_folder(smears, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-d", tmp_path, "-t"]
    subprocess.run([*build, "sdist"], cwd=PROJECT, check=True)
    shutil.unpack_archive(next(tmp_path.glob("*.tar.gz")), tmp_path / "source")
    subprocess.run([*build, "wheel"], cwd=next((tmp_path / "source").iterdir()), check=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    assert package_files(tmp_path / "site") == package_files(PROJECT)  # .gitignore could hide one from the build
    environment = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    command = [sys.executable, "-c", SCRIPT, smears, *TINY, f"data.root={smears}"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment | {"PYTHONPATH": "site"}, text=True)
    assert str(tmp_path / "site") in printed and "NETWORK" not in printed
    assert len(read_csv(tmp_path / "predictions.csv")) == 360
