"""What this machine offers."""

import atexit
import ctypes
import gc
import os
import platform

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def spare_full_collections() -> None:
    """Keeps the garbage collector from walking all of torch's objects again and again as they load, and at exit."""
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)


def reuse_freed_memory() -> None:
    """Makes glibc keep large freed blocks. Otherwise each training step would fault its tensors in anew."""
    if platform.libc_ver()[0] == "glibc":
        # Blocks as large as a ResNet's weights too, from glibc 2.35. An older one ignores more than 32.
        sizes = (M_MMAP_THRESHOLD, 32), (M_MMAP_THRESHOLD, 128), (M_TRIM_THRESHOLD, 512), (M_TOP_PAD, 64)
        for option, megabytes in sizes:
            ctypes.CDLL(None).mallopt(option, megabytes << 20)
