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
from fedsmear.report.detection import METHODS
from fedsmear.report.metrics import BALANCED, FUSED
from fedsmear.report.wording import (
    HEADLINE,
    box_flaws,
    box_lines,
    cautions,
    choice,
    figure,
    gain_verdict,
    mostly_noise,
    noised_verdict,
    points,
    score_lines,
    spread,
    worst_lab,
    worth_it,
)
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
    lines = []
    if results["task"] == "folds":
        lines.append(f"{results['scores_are']}, as the mean and standard deviation of {len(results['folds'])} folds:")
        stored = results["metrics"]  # an earlier release's have no balanced accuracy
        for metric in [metric for metric in HEADLINE if metric in stored] if "accuracy" in stored else stored:
            lines.append(f"  {results['metrics'][metric]:<18}{spread(results['models'][FUSED][metric], metric)}")
    elif results["task"] == "evaluate":
        for name, summary in ({"All labs together": results["test"]["overall"]} | results["test"]["labs"]).items():
            lines += [f"{name}:", *_scores(summary)] if summary else [f"{name}: withheld"]
        lines.append("Labs find the model and their own scores in their results folder.")
    elif results.get("detects") and results["privacy"]["differential_privacy"]:
        lines += ["By noised counts, with intervals that cover the noise only:", *_scores(results["test"]["overall"])]
        if "exact" in results:
            lines += _headline("Outside the guarantee, the exact scores", results["exact"]["overall"], results)
        lines += [results["privacy"]["statement"]]
    elif results.get("detects"):
        lines += _headline("The detector", results["test"]["overall"], results)
        lines += [f"Validation chose {METHODS[results['fusion']['choice']]}.", *box_flaws(results["notes"])]
    elif results["privacy"]["differential_privacy"]:
        noised = results["test"]["overall"]["models"][FUSED]
        lines.append(noised_verdict(noised[BALANCED]))
        if not mostly_noise(noised[BALANCED]):
            lines += [*score_lines(noised, HEADLINE), "  These intervals cover the noise only."]
        if "exact" in results:
            lines += _headline("Outside the guarantee, the exact scores", results["exact"]["overall"], results)
        lines += [results["privacy"]["statement"]]
    else:
        lines += [
            *_headline("The fused model", results["test"]["overall"], results),
            choice(results),
            gain_verdict(results["test"]["gain"]),
            worst_lab(results["test"]["labs"]) if len(results["labs"]) > 1 else "",
        ]
        if personal := results["test"].get("personal"):
            lines += _headline("The labs' personal models", personal["overall"], results)
    lines += [*cautions(results), f"Report: {run / 'report.html'}", f"Model:  {run / 'model'}"]
    if results["task"] == "folds":
        lines[-1] = f"Each fold's report and model: {run / 'fold-1'} and so on"
    print("\n".join(filter(None, lines)))


def _headline(subject: str, overall: dict[str, Any], results: dict[str, Any]) -> list[str]:
    patients = f" of {overall['patients']:,} unseen patients" if results["notes"]["split_by"] == "patient" else ""
    return [
        f"{subject} on {overall['images']:,} test images{patients}:",
        *_scores(overall),
    ]


def _scores(summary: dict[str, Any]) -> list[str]:
    scores = summary["models"][FUSED]
    return box_lines(scores) if "map50" in scores else score_lines(scores, HEADLINE)
