"""`simulate`, `resume`, `fuse` and `settings`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import yaml

import fedsmear
from fedsmear.configs import compose
from fedsmear.configs.schema import Settings
from fedsmear.errors import UserError
from fedsmear.report.metrics import FUSED, TITLES
from fedsmear.report.wording import cautions, choice, gain_verdict, mostly_noise, noised_verdict, score_lines, spread
from fedsmear.runfolder import RunFolder, default_out

HEADLINE = ("accuracy", "sensitivity", "specificity", "roc_auc")


def simulate(arguments: Namespace) -> None:
    overrides = [f"out={default_out()}", *arguments.overrides]
    runs = compose.sweep(overrides) if arguments.multirun else [("", overrides)]
    # Every run's settings are checked before the first one starts.
    planned = [(name, compose.settings(*words)) for name, words in runs]
    from fedsmear.simulation.run import start

    for name, settings in planned:
        out = (settings.out or default_out()) / name
        if arguments.multirun and RunFolder(out).exists():
            _check_same_settings(out, settings)
            show_results(fedsmear.resume(out), out)
        else:
            show_results(start(settings.model_copy(update={"out": out})), out)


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
    lines = []
    if results["task"] == "folds":
        lines.append(f"{results['scores_are']}, as the mean and standard deviation of {len(results['folds'])} folds:")
        lines += [f"  {TITLES[metric]:<18}{spread(results['models'][FUSED][metric], metric)}" for metric in HEADLINE]
    elif results["task"] == "evaluate":
        for name, summary in ({"All labs together": results["test"]["overall"]} | results["test"]["labs"]).items():
            lines += (
                [f"{name}:", *score_lines(summary["models"][FUSED], HEADLINE)] if summary else [f"{name}: withheld"]
            )
        lines.append("Labs find the model and their own scores in their results folder.")
    elif results["privacy"]["differential_privacy"]:
        noised = results["test"]["overall"]["models"][FUSED]
        lines.append(noised_verdict(noised["accuracy"]))
        if not mostly_noise(noised["accuracy"]):
            lines += [*score_lines(noised, HEADLINE), "  These intervals cover the noise only."]
        if "exact" in results:
            lines += _headline("Outside the guarantee, the exact scores", results["exact"]["overall"], results)
        lines += [results["privacy"]["statement"]]
    else:
        lines += [
            *_headline("The fused model", results["test"]["overall"], results),
            choice(results),
            gain_verdict(results["test"]["gain"]),
        ]
    lines += [*cautions(results), f"Report: {run / 'report.html'}", f"Model:  {run / 'model'}"]
    if results["task"] == "folds":
        lines[-1] = f"Each fold's report and model: {run / 'fold-1'} and so on"
    print("\n".join(filter(None, lines)))


def _headline(subject: str, overall: dict[str, Any], results: dict[str, Any]) -> list[str]:
    patients = f" of {overall['patients']:,} unseen patients" if results["notes"]["split_by"] == "patient" else ""
    return [
        f"{subject} on {overall['images']:,} test images{patients}:",
        *score_lines(overall["models"][FUSED], HEADLINE),
    ]
