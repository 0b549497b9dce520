"""Training each backbone by rounds, keeping the round that federated validation likes best."""

from collections.abc import Iterator
from typing import Any

from fedsmear.progress import progress_bar
from fedsmear.protocol.requests import Train, Validate
from fedsmear.server.checkpoint import Checkpoint, Progress
from fedsmear.server.federation import Federation
from fedsmear.strategies import fedavg


def train_backbones(federation: Federation, checkpoint: Checkpoint, census: dict[str, Any]) -> dict[str, Any]:
    all_images = sum(census["overall"]["train"]["images"].values())
    plan, results = federation.plan, {}
    rounds = plan.settings.train.rounds
    with progress_bar("Training", rounds * len(plan.trained), "rounds") as bar:
        for member, backbone in enumerate(plan.trained):
            progress = checkpoint.progress(member)
            bar.n = bar.last_print_n = member * rounds + len(progress.history)
            for latest in _rounds(federation, member, progress, all_images):
                checkpoint.keep_progress(member, progress)
                bar.set_postfix_str(f"{backbone.name} at {latest['validation_accuracy']:.1%}", refresh=False)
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
        checked = federation.ask_sum(Validate(member=member, round=number), progress.current)
        latest = {
            "round": number,
            "train_loss": float(trained["loss"] / trained["share"]),
            "validation_loss": float(checked["loss"] / checked["images"]),
            "validation_accuracy": float(checked["right"] / checked["images"]),
        }
        if all(latest["validation_loss"] < earlier["validation_loss"] for earlier in progress.history):
            progress.best, progress.best_round = progress.current, number
        progress.history.append(latest)
        yield latest
