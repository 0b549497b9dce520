"""Training each backbone by rounds, keeping the round that federated validation likes best."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from fedsmear.detection.matching import mean_precisions
from fedsmear.progress import progress_bar
from fedsmear.protocol.detection import ValidateBoxes
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.requests import Train, Validate
from fedsmear.report.rounding import percent
from fedsmear.report.tensorboard import log_round
from fedsmear.seeds import stream
from fedsmear.server.attendance import StudyFailed
from fedsmear.server.balance import EVEN, Balance
from fedsmear.server.census import census_for
from fedsmear.server.checkpoint import Checkpoint, TrainingState
from fedsmear.server.federation import Federation
from fedsmear.strategies import strategy_for
from fedsmear.strategies.selection import select


def train_backbones(
    federation: Federation, checkpoint: Checkpoint, all_images: int, balance: Balance = EVEN
) -> dict[str, Any]:
    plan, results = federation.plan, {}
    rounds = plan.settings.train.rounds
    with progress_bar("Training", rounds * len(plan.trained), "rounds") as bar:
        for member, backbone in enumerate(plan.trained):
            state = checkpoint.state(member)
            bar.n = bar.last_print_n = member * rounds + len(state.history)
            for latest in _rounds(federation, member, state, all_images, balance):
                checkpoint.keep_state(member, state)
                federation.bytes_so_far()
                if plan.settings.tensorboard:
                    log_round(checkpoint.folder.with_name("tensorboard"), backbone.name, latest)
                bar.set_postfix_str(f"{backbone.name} at {_headline(latest)}", refresh=False)
                bar.update()
            if all(entry["train_loss"] is None for entry in state.history):
                raise StudyFailed(f"No round of {backbone.name} had enough labs that trained.")
            results[backbone.name] = state.summary(backbone.parameters)
        bar.n = bar.total
    return results


def _rounds(
    federation: Federation, member: int, state: TrainingState, all_images: int, balance: Balance
) -> Iterator[dict[str, Any]]:
    settings = federation.plan.settings.train
    for number in range(len(state.history) + 1, settings.rounds + 1):
        if settings.patience and number - state.best_round > settings.patience:
            return
        latest: dict[str, Any] = {"round": number}
        if federation.plan.settings.selection.share < 1:
            latest["labs"] = _selected(federation, member, state, balance)
        request = Train(member=member, round=number, all_images=all_images, prior=balance.prior)
        latest["train_loss"] = _aggregate(federation, request, state, latest.get("labs", ()))
        latest |= _validate(federation, member, number, state.current, balance)
        # A lab's own layers fit the last round's weights, and no others.
        keeps_last = balance.scarce or federation.plan.settings.personal in ("fedbn", "head")
        if keeps_last or all(_beats(latest, earlier) for earlier in state.history):
            state.best, state.best_round = state.current, number
        state.history.append(latest)
        yield latest


def _selected(federation: Federation, member: int, state: TrainingState, balance: Balance) -> list[str]:
    plan, number = federation.plan, len(state.history) + 1
    appeal = dict.fromkeys(federation.present(), 1.0)
    if plan.settings.selection.by == "size":
        sizes = federation.collect_parts(census_for(plan))
        appeal |= {lab: own["fields" if plan.detects else "images"][0].sum() for lab, own in sizes.items()}
    elif plan.settings.selection.by == "loss":
        losses = federation.collect_parts(Validate(member=member, round=number, prior=balance.prior), state.current)
        appeal |= {lab: float(own["loss"] / own["images"]) for lab, own in losses.items() if own["images"]}
    earlier = [entry["labs"] for entry in state.history]
    rng = stream(plan.settings.seed, "selection", member, number)
    chosen = select(appeal, plan.settings.selection.share, earlier, rng)
    return list(federation.narrowed(federation.present(), chosen, strategy_for(plan.settings.strategy).fewest_labs()))


def _aggregate(federation: Federation, request: Train, state: TrainingState, labs: Collection[str]) -> float | None:
    """Moves the weights, and returns the training loss. If too few labs trained, the round changes nothing."""
    strategy, weights = strategy_for(federation.plan.settings.strategy), state.current
    nothing = np.zeros(weights["parameters"].shape, np.float32)
    attached = weights | {name: state.memory.get(name, nothing) for name in strategy.extra_vectors}
    if strategy.needs_each:
        parts = federation.collect_parts(request, attached, labs, strategy.fewest_labs())
        answers = [part for part in parts.values() if part["share"]]
        if len(answers) < strategy.fewest_labs():
            return None
        change, loss = strategy.combine(answers), np.median([each["loss"] / each["share"] for each in answers])
    else:
        sums = federation.aggregate(request, attached, labs)
        if not sums["share"]:
            return None
        if thin := federation.plan.compression(request.member):
            sums["parameters"] = thin.expand(sums["parameters"], request.round)
        change, loss = strategy.mean_change(sums), sums["loss"] / sums["share"]
        state.memory |= {name: (sums[name] / sums["share"]).astype(np.float32) for name in strategy.extra_vectors}
    change["parameters"] = strategy.step(change["parameters"], state.memory, request.round)
    state.current = {kind: np.add(value, change[kind], out=np.empty_like(value)) for kind, value in weights.items()}
    return float(loss)


def _validate(federation: Federation, member: int, number: int, weights: Arrays, balance: Balance) -> dict[str, float]:
    if federation.plan.detects:
        sums = federation.aggregate(ValidateBoxes(member=member, round=number), weights)
        loose, strict = mean_precisions(sums["matches"], sums["boxes"])
        return {"validation_map50": float(loose), "validation_map": float(strict)}
    sums = federation.aggregate(Validate(member=member, round=number, prior=balance.prior), weights)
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
        return percent(latest["validation_accuracy"])
    return f"mAP@0.5 {latest['validation_map50']:.2f}"
