"""Federated learning on blood smears. Research software, not a medical device."""

from importlib import import_module
from typing import Any

from fedsmear.errors import UserError
from fedsmear.faults import explained as _explained
from fedsmear.offline import stay_offline

__version__ = "0.4.0"

stay_offline()

# Loaded on first use, so that `fedsmear --help` does not wait for torch.
_API = {
    "settings": "fedsmear.configs.compose",
    "simulate": "fedsmear.simulation.run",
    "resume": "fedsmear.simulation.run",
    "fuse": "fedsmear.simulation.run",
    "predict": "fedsmear.inference.predict",
    "evaluate": "fedsmear.inference.evaluate",
    "check_data": "fedsmear.data.check",
    "audit_run": "fedsmear.audit.run",
    "compare": "fedsmear.simulation.compare",
    "export": "fedsmear.inference.export",
    "features_for": "fedsmear.inference.export",
    "pixels_for": "fedsmear.inference.export",
}
__all__ = [
    "UserError",
    "audit_run",
    "check_data",
    "compare",
    "evaluate",
    "export",
    "features_for",
    "fuse",
    "pixels_for",
    "predict",
    "resume",
    "settings",
    "simulate",
]


def __getattr__(name: str) -> Any:
    if name not in _API:
        raise AttributeError(f"module 'fedsmear' has no attribute {name!r}")
    function = globals()[name] = _explained()(getattr(import_module(_API[name]), name))
    function.__module__ = __name__  # where pickle looks for it
    return function
