"""`simulate`, `compare`, `resume`, `fuse`, `weights` and `settings`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import yaml

import fedsmear
from fedsmear.configs import compose
from fedsmear.errors import UserError
from fedsmear.report.benefit import lines
from fedsmear.report.metrics import BALANCED
from fedsmear.report.task_report import report_for
from fedsmear.report.wording import figure, points
from fedsmear.runfolder import default_out
from fedsmear.simulation.sweep import multirun


def simulate(arguments: Namespace) -> None:
    """Runs a simulation or a sweep, and prints each run's results."""
    if not arguments.multirun:
        settings = compose.settings(*arguments.overrides)  # a mistake is found before torch is loaded
        from fedsmear.simulation.run import start

        show_results(result := start(settings), result.folder)
    elif sweep := multirun(arguments.overrides, lambda result: show_results(result, result.folder)):
        print(f"\n{sweep.means}\nSummary: {sweep.folder / 'summary.csv'}\nReport:  {sweep.folder / 'report.html'}")


def tables(arguments: Namespace) -> None:
    """Writes the tables and charts of a run, sweep or comparison, and lists the files."""
    print(*fedsmear.tables(arguments.folder, arguments.out), sep="\n")


def compare(arguments: Namespace) -> None:
    """Runs a comparison, and prints its table."""
    lists = {name: getattr(arguments, name).replace(",", " ").split() for name in ("strategies", "baselines")}
    seeds = seeds_in(arguments.seeds)
    out = compose.settings(*arguments.overrides).out or default_out()
    results = fedsmear.compare(*arguments.overrides, f"out={out}", seeds=seeds, **lists)
    print(f"  {'':<20}{'Balanced accuracy':>18}{'Sensitivity':>13}{'Specificity':>13}")
    for title, arm in results["arms"].items():
        against = "" if title == results["reference"] else f"  {points(arm['balanced']['against_reference'])} points"
        parts = "".join(f"{figure(arm[metric]):>13}" for metric in ("sensitivity", "specificity"))
        print(f"  {title:<20}{figure(arm[BALANCED]['value']):>18}{parts}{against}")
    print(f"Validation chose {results['winner']}.\n\nDoes this help us?", *lines(results["benefit"]), sep="\n")
    print(*results["cautions"], f"Report: {out / 'report.html'}", sep="\n")


def seeds_in(text: str) -> list[int]:
    """The value of `--seeds`."""
    seeds = text.replace(",", " ").split()
    if not all(seed.isdecimal() and len(seed) < 40 for seed in seeds):
        raise UserError("--seeds takes whole numbers, such as 0,1,2.")
    return [int(seed) for seed in seeds]


def resume(arguments: Namespace) -> None:
    """Goes on with a stopped run, and prints its results."""
    show_results(fedsmear.resume(arguments.run), arguments.run)


def fuse(arguments: Namespace) -> None:
    """Fuses a run's models again, and prints the new results."""
    overrides = [f"out={default_out()}", *arguments.overrides]
    out = [word.removeprefix("out=") for word in overrides if word.startswith("out=")][-1]
    show_results(fedsmear.fuse(arguments.run, *overrides), Path(out))


def weights(arguments: Namespace) -> None:
    """Downloads a study's pretrained weights into a folder, and lists the files."""
    if "=" in arguments.folder.name:
        raise UserError(f"Name the folder first, as in: fedsmear weights FOLDER {arguments.folder}")
    settings = compose.settings(*arguments.overrides)
    from fedsmear.models.carried import FOLDER, VARIABLE, fetch_weights

    if files := fetch_weights(settings, arguments.folder):
        print(*files, f"On the other machine, put them in {FOLDER}, or set {VARIABLE} to their folder.", sep="\n")
    else:
        print("This study downloads no weights.")


def show_settings(arguments: Namespace) -> None:
    """Prints every setting as YAML."""
    tree = compose.settings(*arguments.overrides).model_dump(mode="json")
    print(yaml.safe_dump(tree, sort_keys=False, allow_unicode=True), end="")


def show_results(results: dict[str, Any], run: Path) -> None:
    """Prints a finished run's scores, cautions and files."""
    print(*report_for(results).terminal_lines(results, run), sep="\n")
