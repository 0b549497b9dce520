"""Federated learning on blood smears. Research software, not a medical device."""

from typing import Any

from fedsmear.api import MODULES as _MODULES
from fedsmear.api import load as _load
from fedsmear.errors import UserError
from fedsmear.offline import stay_offline
from fedsmear.version import __version__

__all__ = ["UserError", "__version__", *_MODULES]

stay_offline()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fedsmear' has no attribute {name!r}")
    return globals().setdefault(name, _load(name))
