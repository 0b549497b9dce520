import os
import socket
import subprocess
import sys

import pytest

import fedsmear
from fedsmear.machine import usable_cores
from tests.helpers import TINY, files_in

pytestmark = pytest.mark.slow

# Every Python process of the run, Ray's own too, refuses and records any address but this machine's loopback.
# Workers also refuse the data and the run's folder, and the first that is about to open a sum dies.
# It is also recorded if Ray would spill its objects where other users can read them.
GUARD = """
import os, sys
from contextlib import suppress
from pathlib import Path

is_worker = any("default_worker" in word for word in sys.orig_argv[:3])

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        address = arguments[0] if event == "socket.getaddrinfo" else arguments[1]
        host = address[0] if isinstance(address, tuple) else address if event == "socket.getaddrinfo" else None
        if host not in (None, "127.0.0.1", "::1", "localhost", os.uname().nodename):
            open(os.environ["STRAY"], "a").write(f"{event} {address}\\n")
            raise OSError("not loopback")
    elif event == "os.mkdir" and "ray_spilled_objects" in str(arguments[0]):
        if all(each.stat().st_mode & 0o001 for each in Path(arguments[0]).parents if each.exists()):
            open(os.environ["STRAY"], "a").write(f"other users can enter {arguments[0]}\\n")
    elif is_worker and event in ("open", "sqlite3.connect", "os.listdir", "os.scandir", "os.mkdir"):
        if str(arguments[0]).startswith(tuple(os.environ["HIDDEN"].split(os.pathsep))):
            open(os.environ["STRAY"], "a").write(f"{event} {arguments[0]}\\n")
            raise FileNotFoundError("not on this node")
    elif is_worker and event == "pickle.find_class" and arguments[1] == "SecAggRound":
        with suppress(FileExistsError):
            os.mkdir(os.environ["DIED"])
            os._exit(1)

sys.addaudithook(watch)
"""


def test_ray_gives_the_embedded_model_on_loopback_with_no_shared_folder_and_a_lost_worker(smears, tmp_path):
    words = (*TINY, "privacy.secure_sums=true", "strategy=scaffold", "heads=[naive_bayes]", f"data.root={smears}")
    (tmp_path / "sitecustomize.py").write_text(GUARD)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "STRAY": str(tmp_path / "stray")}
    environment |= {"HIDDEN": f"{smears}{os.pathsep}{tmp_path / 'ray'}", "DIED": str(tmp_path / "died")}
    threads = max(1, usable_cores() // 3)
    command = [sys.executable, "-m", "fedsmear", "simulate", *words, "runtime=ray", f"ray.cpus={threads}"]
    subprocess.run([*command, f"out={tmp_path / 'ray'}"], env=environment, check=True, timeout=300)
    fedsmear.simulate(*words, f"out={tmp_path / 'embedded'}")
    assert files_in(tmp_path / "ray/model") == files_in(tmp_path / "embedded/model")
    assert fedsmear.results(tmp_path / "ray").predictions == fedsmear.results(tmp_path / "embedded").predictions
    assert (tmp_path / "died").exists() and not (tmp_path / "stray").exists()


def test_a_cluster_that_is_not_there_is_named_at_once(smears, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    with socket.socket() as deaf, pytest.raises(fedsmear.UserError, match=r"(?s)Cannot reach Ray at 127.*resume"):
        deaf.bind(("127.0.0.1", 0))
        address = f"ray.address=127.0.0.1:{deaf.getsockname()[1]}"
        fedsmear.simulate(*TINY, f"data.root={smears}", "runtime=ray", address, out=tmp_path / "run")
