"""The documented Python names. Each is loaded on first use, so that `fedsmear --help` does not wait for torch."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from fedsmear.faults import explained

MODULES = {
    "settings": "configs.compose",
    "simulate": "simulation.run",
    "resume": "simulation.run",
    "fuse": "simulation.run",
    "compare": "simulation.compare",
    "sweep": "simulation.sweep",
    "Sweep": "report.sweep",
    "tables": "report.gather",
    "results": "report.result",
    "Result": "report.result",
    "Data": "data.arrays",
    "Table": "report.table",
    "Hooks": "hooks.given",
    "Step": "hooks.step",
    "Round": "hooks.rounds",
    "predict": "inference.predict",
    "evaluate": "inference.evaluate",
    "adapt": "inference.adapt",
    "calibrate": "slide.calibrate",
    "convert": "inference.convert",
    "export": "inference.export",
    "features_for": "inference.export",
    "pixels_for": "inference.predict",
    "check_data": "data.check",
    "audit_run": "audit.run",
    "paper": "papers.run",
    "PaperTables": "papers.tables",
}


def load(name: str) -> Callable[..., Any]:
    """The class or function of that name. A full disk or a damaged file reaches its caller as a UserError."""
    with explained():
        found = getattr(import_module(f"fedsmear.{MODULES[name]}"), name)
    if isinstance(found, type):
        return found
    function = explained()(found)
    function.__module__ = "fedsmear"  # where pickle looks for it
    return function
