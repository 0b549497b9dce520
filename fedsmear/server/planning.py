"""Fixing a study's plan and starting weights."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedsmear.configs.schema import StudySettings
from fedsmear.errors import UserError
from fedsmear.models.names import stand_in_note
from fedsmear.models.network import Network, Weights
from fedsmear.models.pretrained import starting_network
from fedsmear.progress import say
from fedsmear.protocol.plan import Plan, PlannedBackbone
from fedsmear.server.checkpoint import Checkpoint, Progress


@dataclass(frozen=True)
class Opening:
    """All that a new run starts from."""

    plan: Plan
    weights: list[Weights]
    notes: dict[str, Any]  # for the report
    training: dict[str, Any] | None = None  # the record of training, where it is already done

    def keep(self, checkpoint: Checkpoint) -> None:
        for member, weights in enumerate(self.weights):
            checkpoint.keep_progress(member, Progress(weights, weights))
        checkpoint.stage("notes", lambda: self.notes)
        if self.training:
            checkpoint.stage("training", lambda: self.training)
        checkpoint.keep_plan(self.plan)


def open_study(
    settings: StudySettings,
    classes: Sequence[str],
    positive: int | None,
    subgroups: Mapping[str, tuple[str, ...]],
    networks: Sequence[Network] | None = None,
) -> Opening:
    """`networks` replace the backbones' usual starting points."""
    if settings.fusion.target_sensitivity is not None and positive is None:
        raise UserError("fusion.target_sensitivity needs exactly two classes. Drop it, or merge classes.")
    planned, weights, stand_ins = [], [], []
    for member, backbone in enumerate(settings.backbones):
        network = networks[member] if networks else starting_network(backbone, settings, len(classes))
        weights.append(network.weights())
        if note := stand_in_note(backbone.name):
            say(note)
            stand_ins.append(note)
        planned.append(
            PlannedBackbone(
                name=backbone.model_copy(update={"name": network.architecture.backbone}).label
                if note
                else backbone.label,
                architecture=network.architecture,
                parameters=len(weights[-1]["parameters"]),
                buffers=len(weights[-1]["buffers"]),
                lr=settings.train.lr * backbone.lr_scale,
                # Random weights come with no statistics worth keeping.
                freeze_batch_norm=settings.train.freeze_batch_norm and (settings.pretrained or bool(backbone.weights)),
            )
        )
    without_paths = tuple(backbone.model_copy(update={"weights": None}) for backbone in settings.backbones)
    plan = Plan(
        study=secrets.token_hex(8),
        classes=tuple(classes),
        positive=positive,
        backbones=tuple(planned),
        subgroups=dict(subgroups),
        settings=settings.model_copy(update={"backbones": without_paths}),
    )
    return Opening(plan, weights, {"stand_ins": stand_ins})
