"""Several simulations from one command. All their settings are checked before torch is loaded."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from fedsmear.configs import compose
from fedsmear.errors import UserError
from fedsmear.runfolder import RunFolder, default_out, repeatable


def simulate_each(overrides: Sequence[str], multirun: bool) -> Iterator[tuple[dict[str, Any], Path]]:
    """Yields the results and folder of one run or, if `multirun`, of each in a sweep. A sweep resumes its runs."""
    overrides = [f"out={default_out()}", *overrides]
    runs = compose.sweep(overrides) if multirun else [("", overrides)]
    planned = [(name, compose.settings(*words)) for name, words in runs]
    from fedsmear.simulation.run import resume, start

    for name, settings in planned:
        out = (settings.out or default_out()) / name
        with repeatable(out.parent) if multirun else nullcontext():
            if not (multirun and RunFolder(out).exists()):
                results = start(settings.model_copy(update={"out": out}))
            elif compose.settings(f"config={RunFolder(out).config}") == settings.model_copy(update={"out": None}):
                results = resume(out)
            else:
                raise UserError(f"{out} holds a run with other settings. Choose another out=.")
        yield results, out
