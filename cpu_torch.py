"""Installs a CPU build of torch into the environment that runs this, on Linux without an NVIDIA GPU.

Run it before `pip install .`, which then keeps that build instead of fetching the default one, with 4 GB of CUDA.
FEDSMEAR_TORCH may be auto, cpu (even beside a GPU), default (do nothing), an index's URL or a folder of wheels.
"""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata, util
from pathlib import Path

UV = "uv>=0.13.5,<0.14"  # it knows PyTorch's index. Flower needs the same range, so it is fetched only once
IMPATIENT = {"UV_HTTP_RETRIES": "1", "UV_HTTP_CONNECT_TIMEOUT": "7", "UV_HTTP_TIMEOUT": "15"}


def has_gpu() -> bool:
    """Whether there is a card that the default build could use. WSL has the driver's tool, but no such device."""
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    tool = shutil.which("nvidia-smi")
    return bool(tool) and subprocess.run([tool, "-L"], capture_output=True).stdout.startswith(b"GPU")


def source(choice: str) -> list[str] | None:
    """uv's options for where the CPU build lies, or None if the default build is wanted."""
    if choice == "default" or (choice == "auto" and (sys.platform != "linux" or has_gpu())):
        return None
    if choice in ("auto", "cpu"):
        return ["--torch-backend", "cpu"]
    if "://" in choice:
        return ["--default-index", choice]
    if (folder := Path(choice).expanduser()).is_dir():
        return ["--no-index", "--find-links", folder.resolve().as_uri()]
    sys.exit(f"FEDSMEAR_TORCH is {choice}. It must be auto, cpu, default, an index's URL or a folder of wheels.")


def requirements() -> list[str]:
    """The project's ranges for torch and torchvision, whose builds work only as a pair."""
    project = tomllib.loads(Path(__file__).with_name("pyproject.toml").read_text(encoding="utf-8"))["project"]
    return [each for each in project["dependencies"] if re.match(r"torch(vision)?\b", each)]


def main() -> None:
    """Installs the pair, or says why pip will take the default build."""
    if (options := source(os.environ.get("FEDSMEAR_TORCH") or "auto")) is None:
        return
    print("Looking for a CPU build of torch. FEDSMEAR_TORCH=default skips this.", flush=True)
    if not util.find_spec("uv"):
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", UV])
    # The pair's own dependencies are left to pip, which knows the user's mirrors.
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--no-cache", "--system-certs"]
    command = [*install, "--python", sys.executable, *options, *requirements()]
    done = subprocess.run(command, env=IMPATIENT | os.environ, stderr=subprocess.PIPE, text=True, errors="replace")
    if done.returncode:
        print(f"No CPU build could be had ({' '.join(done.stderr.rpartition('cause:')[2].split())}).")
        print("So pip takes the default build. It works too, but is 5 GB larger.")
    else:
        print(f"torch {metadata.version('torch')} is installed.")


if __name__ == "__main__":
    main()
