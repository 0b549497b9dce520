"""The names of devices. It imports nothing heavy, so that the command line can check one at once."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

NAMES = "auto, cpu, cuda, cuda:N (such as cuda:1) or mps"
# What NVIDIA's driver leaves on Linux, in WSL and on Windows, and AMD's, whose cards torch also calls cuda.
DRIVERS = ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg", "$SYSTEMROOT/System32/nvcuda.dll", "/dev/kfd")


def device_name(text: str) -> str:
    """`text`, if it names a device. Otherwise it raises ValueError."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", text):
        raise ValueError(f"{text!r} is no device. Choose {NAMES}")
    return text


def may_have_gpu() -> bool:
    """Whether it is worth the seconds that importing torch takes, to ask it for a GPU."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path(os.path.expandvars(each)).exists() for each in DRIVERS) and bool(find_spec("torch"))
