"""Training each backbone by rounds, keeping the round that federated validation likes best."""

from collections.abc import Iterator
from typing import Any

from fedsmear.detection.matching import mean_precisions
from fedsmear.progress import progress_bar
from fedsmear.protocol.detection import ValidateBoxes
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.requests import Train, Validate
from fedsmear.server.checkpoint import Checkpoint, Progress
from fedsmear.server.federation import Federation
from fedsmear.strategies import fedavg


def train_backbones(federation: Federation, checkpoint: Checkpoint, all_images: int) -> dict[str, Any]:
    plan, results = federation.plan, {}
    rounds = plan.settings.train.rounds
    with progress_bar("Training", rounds * len(plan.trained), "rounds") as bar:
        for member, backbone in enumerate(plan.trained):
            progress = checkpoint.progress(member)
            bar.n = bar.last_print_n = member * rounds + len(progress.history)
            for latest in _rounds(federation, member, progress, all_images):
                checkpoint.keep_progress(member, progress)
                bar.set_postfix_str(f"{backbone.name} at {_headline(latest)}", refresh=False)
                bar.update()
            results[backbone.name] = progress.summary(backbone.parameters)
        bar.n = bar.total
    return results


def _rounds(federation: Federation, member: int, progress: Progress, all_images: int) -> Iterator[dict[str, Any]]:
    settings = federation.plan.settings.train
    for number in range(len(progress.history) + 1, settings.rounds + 1):
        if settings.patience and number - progress.best_round > settings.patience:
            return
        trained = federation.ask_sum(Train(member=member, round=number, all_images=all_images), progress.current)
        progress.current = fedavg.update(progress.current, trained)
        latest = {"round": number, "train_loss": float(trained["loss"] / trained["share"])}
        latest |= _validate(federation, member, number, progress.current)
        if all(_beats(latest, earlier) for earlier in progress.history):
            progress.best, progress.best_round = progress.current, number
        progress.history.append(latest)
        yield latest


def _validate(federation: Federation, member: int, number: int, weights: Arrays) -> dict[str, float]:
    if federation.plan.detects:
        sums = federation.ask_sum(ValidateBoxes(member=member, round=number), weights)
        loose, strict = mean_precisions(sums["matches"], sums["boxes"])
        return {"validation_map50": float(loose), "validation_map": float(strict)}
    sums = federation.ask_sum(Validate(member=member, round=number), weights)
    return {
        "validation_loss": float(sums["loss"] / sums["images"]),
        "validation_accuracy": float(sums["right"] / sums["images"]),
    }


def _beats(one: dict[str, float], other: dict[str, float]) -> bool:
    if "validation_loss" in one:
        return one["validation_loss"] < other["validation_loss"]
    # A tie goes to the later round, because a detector from scratch finds nothing at first.
    return one["validation_map50"] + one["validation_map"] >= other["validation_map50"] + other["validation_map"]


def _headline(latest: dict[str, float]) -> str:
    if "validation_accuracy" in latest:
        return f"{latest['validation_accuracy']:.1%}"
    return f"mAP@0.5 {latest['validation_map50']:.2f}"
