"""The built wheel runs the whole job from another folder, and opens no connection."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.helpers import TINY, read_csv

pytestmark = pytest.mark.slow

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


def test_the_wheel_runs_offline_from_another_folder(smears, tmp_path):
    project = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=project, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert "fedsmear/client/deploy/policy.yaml" in wheel.namelist()
    environment = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    command = [sys.executable, "-c", SCRIPT, smears, *TINY, f"data.root={smears}"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment | {"PYTHONPATH": "site"}, text=True)
    assert str(tmp_path / "site") in printed and "NETWORK" not in printed
    assert len(read_csv(tmp_path / "predictions.csv")) == 360
