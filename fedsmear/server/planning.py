"""Fixing a study's plan and starting weights."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedsmear.configs.heads import HeadSettings
from fedsmear.configs.schema import BackboneSettings, FusionSettings, StudySettings
from fedsmear.detection.bundle import DetectorBundle
from fedsmear.detection.network import Detector
from fedsmear.detection.roles import describe_roles, roles_of
from fedsmear.detection.starting import starting_detectors
from fedsmear.errors import UserError
from fedsmear.fusion.result import Fusion
from fedsmear.models.bundle import Bundle
from fedsmear.models.manifest import MANIFEST, opened_manifest
from fedsmear.models.members import Head
from fedsmear.models.names import stand_in_note
from fedsmear.models.network import Network
from fedsmear.models.pretrained import centre_features, starting_network
from fedsmear.models.weights import Weights
from fedsmear.progress import say
from fedsmear.protocol.plan import Plan, PlannedBackbone
from fedsmear.server.checkpoint import Checkpoint, TrainingState
from fedsmear.server.detection import shipping
from fedsmear.server.feasibility import check_feasible

# The rate that suits a few early stages wrecks a whole pretrained network.
CUT_LR, WHOLE_LR = 2e-3, 3e-4


@dataclass(frozen=True)
class StudySpec:
    """What a plan needs besides the settings."""

    labs: tuple[str, ...]
    classes: tuple[str, ...]
    positive: int | None
    subgroups: dict[str, tuple[str, ...]]
    secure_sums: bool


@dataclass(frozen=True)
class InitialState:
    """All that a new run starts from."""

    plan: Plan
    weights: list[Weights]
    notes: dict[str, Any]  # for the report
    done: dict[str, Any] = field(default_factory=dict)  # the results of stages that need not run
    heads: Sequence[Head] = ()  # already fitted
    last: Weights | None = None  # of a detector that is evaluated with two checkpoints

    def keep(self, checkpoint: Checkpoint) -> None:
        for member, weights in enumerate(self.weights):
            checkpoint.keep_state(member, TrainingState(self.last or weights, weights))
        for head in self.heads:
            member = [backbone.name for backbone in self.plan.backbones].index(head.backbone.name)
            checkpoint.keep_head(member, head.fitted.kind, head.fitted.arrays())
        for stage, result in (self.done | {"notes": self.notes}).items():
            checkpoint.stage(stage, result.copy)
        checkpoint.keep_plan(self.plan)


def open_study(settings: StudySettings, spec: StudySpec, networks: Sequence[Network] | None = None) -> InitialState:
    """`networks` replace the backbones' usual starting points."""
    if settings.detects:
        initial = _open_detection(settings, spec, starting_detectors(settings, len(spec.classes)))
        return replace(initial, plan=initial.plan.model_copy(update={"started_from": _origin(settings.detect.weights)}))
    check_feasible(settings, len(spec.labs), spec.secure_sums)
    if settings.fusion.target_sensitivity is not None and spec.positive is None:
        raise UserError("fusion.target_sensitivity needs exactly two classes. Drop it, or merge classes.")
    private = settings.privacy.epsilon is not None
    if private and spec.subgroups:
        raise UserError("Scores by column have no private mechanism. Drop data.group_by.")
    planned, weights, stand_ins = [], [], []
    for member, backbone in enumerate(settings.backbones):
        network = networks[member] if networks else starting_network(backbone, settings, len(spec.classes))
        if private and not networks:
            centre_features(network)
        weights.append(network.weights())
        if settings.personal == "fedbn" and not network.personal_part("fedbn")["parameters"].any():
            raise UserError(f"{backbone.label} has no BatchNorm for a lab to keep. Use personal=head or finetune.")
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
                features=network.head.in_features,
                lr=(settings.train.lr or (CUT_LR if backbone.stride else WHOLE_LR)) * backbone.lr_scale,
                # Random weights come with no statistics worth keeping.
                freeze_batch_norm=settings.train.freeze_batch_norm
                and settings.personal != "fedbn"
                and (settings.pretrained or bool(backbone.weights)),
            )
        )
    without_paths = tuple(backbone.model_copy(update={"weights": None}) for backbone in settings.backbones)
    plan = Plan(
        study=secrets.token_hex(8),
        **vars(spec),
        backbones=tuple(planned),
        settings=settings.model_copy(update={"backbones": without_paths}),
    )
    return InitialState(plan, weights, {"stand_ins": stand_ins})


def _origin(weights: Path | None) -> str | None:
    """Weights from one of our bundles bring along whatever that model reveals."""
    if weights is None or not weights.with_name(MANIFEST).exists():
        return None
    with opened_manifest(weights.parent) as manifest:
        return str(manifest["privacy"]["statement"])


def _open_detection(settings: StudySettings, spec: StudySpec, detectors: Sequence[Detector]) -> InitialState:
    check_feasible(settings, len(spec.labs), spec.secure_sums)
    say(describe_roles(spec.classes, roles_of(spec.classes, settings.detect)))
    weights = [detector.weights() for detector in detectors]
    planned = [
        PlannedBackbone(
            name=detector.architecture.backbone + " transfer" * detector.architecture.frozen_backbone,
            architecture=detector.architecture,
            **{kind: len(vector) for kind, vector in own.items()},
            features=0,
            lr=settings.train.lr or CUT_LR,
            freeze_batch_norm=False,
        )
        for detector, own in zip(detectors, weights, strict=True)
    ]
    without_paths = {
        "detect": settings.detect.model_copy(update={"weights": None}),
        "backbones": StudySettings().backbones,
    }
    plan = Plan(
        study=secrets.token_hex(8),
        **vars(spec),
        backbones=tuple(planned),
        settings=settings.model_copy(update=without_paths),
    )
    return InitialState(plan, weights, {})


def open_from_detector(
    settings: StudySettings, spec: StudySpec, bundle: DetectorBundle, evaluate_only: bool
) -> InitialState:
    first, *others = bundle.networks.values()
    roles = {role: tuple(bundle.classes[index] for index in own) for role, own in bundle.roles}
    model = {"model": first.architecture.backbone} | first.architecture.model_dump(include={"depth", "width"})
    changes = {"task": "detect", "image": bundle.image, "detect": settings.detect.model_copy(update=roles | model)}
    initial = _open_detection(settings.model_copy(update=changes), spec, [first])
    initial = _continuing(initial, bundle, evaluate_only)
    if not evaluate_only:
        return initial
    combination = bundle.combination if others else bundle.combination.model_copy(update={"method": "best"})
    done = {"census": {}, "training": {}, "fusion": shipping(combination)}
    return replace(initial, done=done, last=others[0].weights() if others else None)


def _continuing(initial: InitialState, bundle: Bundle | DetectorBundle, evaluate_only: bool) -> InitialState:
    origin = {"started_from": bundle.privacy["statement"], "task": "evaluate" if evaluate_only else "train"}
    notes = initial.notes | {"synthetic": bundle.synthetic and evaluate_only}
    return replace(initial, plan=initial.plan.model_copy(update=origin), notes=notes)


def open_from_bundle(settings: StudySettings, spec: StudySpec, bundle: Bundle, evaluate_only: bool) -> InitialState:
    """The bundle decides the backbones and their preprocessing."""
    members, heads = bundle.model.backbones, bundle.model.heads
    changes: dict[str, Any] = {
        "backbones": tuple(BackboneSettings.model_validate(member.name) for member in members),
        "image": bundle.image,
        "pretrained": True,
    }
    if evaluate_only:
        changes["personal"] = None
        changes["fusion"] = FusionSettings(tta=members[0].tta)
        kinds = tuple(head.fitted.kind for head in heads)
        changes["heads"] = HeadSettings(kinds=kinds, frozen=len(heads) == len(bundle.model.members))
    initial = open_study(settings.model_copy(update=changes), spec, [member.network for member in members])
    initial = _continuing(initial, bundle, evaluate_only)
    if not evaluate_only:
        return initial
    temperatures = [member.temperature for member in bundle.model.members]
    fusion = Fusion(
        fitness="accuracy", temperatures=temperatures, weights=list(bundle.model.weights), threshold=bundle.threshold
    )
    done: dict[str, Any] = {"census": {}, "training": {}, "heads": {}, "fusion": fusion.model_dump(mode="json")}
    done["drift"] = {"usual": bundle.usual and bundle.usual.model_dump(mode="json"), "labs": {}}
    return replace(initial, done=done, heads=heads)
