"""What the benchmarks share: running the real command, and holding figures against targets."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

COMMAND = [sys.executable, "-m", "fedsmear"]


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the images that docs/benchmarks.md names")
    parser.add_argument("out", type=Path, help="a folder for the runs")
    return parser.parse_args()


def simulate(out: Path, *overrides: str, clone: Path | None = None) -> tuple[dict[str, Any], dict[str, float]]:
    """A run's metrics, and its cost from start to finish. `clone` holds another release, to run in place of this."""
    cost_file = out.with_name(f"{out.name}.cost.json")
    if not cost_file.exists():
        started = time.monotonic()
        command = [*COMMAND, "simulate", *overrides, f"out={out}"]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=clone)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"The run in {out} failed.")
        cost_file.write_text(json.dumps({"minutes": (time.monotonic() - started) / 60, "gb": usage.ru_maxrss / 1e6}))
    return json.loads((out / "metrics.json").read_text()), json.loads(cost_file.read_text())


class Targets:
    def __init__(self) -> None:
        self.missed = 0

    def at_least(self, name: str, value: float, target: float) -> None:
        self._show(name, value, f"at least {target}", value >= target)

    def at_most(self, name: str, value: float, target: float) -> None:
        self._show(name, value, f"at most {target}", value <= target)

    def _show(self, name: str, value: float, target: str, met: bool) -> None:
        self.missed += not met
        print(f"{'met   ' if met else 'MISSED'} {name}: {value:.4g} ({target})", flush=True)

    def exit(self) -> None:
        sys.exit(1 if self.missed else 0)
