"""`simulate`, `resume`, `fuse` and `settings`."""

from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import yaml

import fedsmear
from fedsmear.configs import compose
from fedsmear.configs.schema import Settings
from fedsmear.errors import UserError
from fedsmear.report.metrics import BALANCED
from fedsmear.report.task_report import report_for
from fedsmear.report.wording import figure, points, worth_it
from fedsmear.runfolder import RunFolder, default_out, repeatable


def simulate(arguments: Namespace) -> None:
    overrides = [f"out={default_out()}", *arguments.overrides]
    runs = compose.sweep(overrides) if arguments.multirun else [("", overrides)]
    # Every run's settings are checked before the first one starts.
    planned = [(name, compose.settings(*words)) for name, words in runs]
    from fedsmear.simulation.run import start

    for name, settings in planned:
        out = (settings.out or default_out()) / name
        with repeatable(out.parent) if arguments.multirun else nullcontext():
            if arguments.multirun and RunFolder(out).exists():
                _check_same_settings(out, settings)
                show_results(fedsmear.resume(out), out)
            else:
                show_results(start(settings.model_copy(update={"out": out})), out)


def compare(arguments: Namespace) -> None:
    lists = {name: getattr(arguments, name).replace(",", " ").split() for name in ("strategies", "seeds", "baselines")}
    if not all(seed.isdecimal() and len(seed) < 40 for seed in lists["seeds"]):
        raise UserError("--seeds takes whole numbers, such as 0,1,2.")
    out = compose.settings(*arguments.overrides).out or default_out()
    seeds = [int(seed) for seed in lists.pop("seeds")]
    results = fedsmear.compare(*arguments.overrides, f"out={out}", seeds=seeds, **lists)
    print(f"  {'':<20}{'Balanced accuracy':>18}{'Sensitivity':>13}{'Specificity':>13}")
    for title, arm in results["arms"].items():
        against = "" if title == results["reference"] else f"  {points(arm['balanced']['against_reference'])} points"
        parts = "".join(f"{figure(arm[metric]):>13}" for metric in ("sensitivity", "specificity"))
        print(f"  {title:<20}{figure(arm[BALANCED]['value']):>18}{parts}{against}")
    gains = (worth_it(*pair) for pair in results["balanced_gains"].items())
    print(f"Validation chose {results['winner']}.", *gains, sep="\n")
    print(*results["cautions"], f"Report: {out / 'report.html'}", sep="\n")


def _check_same_settings(run: Path, settings: Settings) -> None:
    if compose.settings(f"config={RunFolder(run).config}") != settings.model_copy(update={"out": None}):
        raise UserError(f"{run} holds a run with other settings. Choose another out=.")


def resume(arguments: Namespace) -> None:
    show_results(fedsmear.resume(arguments.run), arguments.run)


def fuse(arguments: Namespace) -> None:
    overrides = [f"out={default_out()}", *arguments.overrides]
    out = [word.removeprefix("out=") for word in overrides if word.startswith("out=")][-1]
    show_results(fedsmear.fuse(arguments.run, *overrides), Path(out))


def show_settings(arguments: Namespace) -> None:
    tree = compose.settings(*arguments.overrides).model_dump(mode="json")
    print(yaml.safe_dump(tree, sort_keys=False, allow_unicode=True), end="")


def show_results(results: dict[str, Any], run: Path) -> None:
    print(*report_for(results).terminal_lines(results, run), sep="\n")
