"""The plan and starting weights of a classification study."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from fedsmear.configs.fusion import FusionSettings
from fedsmear.configs.heads import HeadSettings
from fedsmear.configs.lora import LoraSettings
from fedsmear.configs.privacy import PrivacySettings
from fedsmear.configs.recipes import RecipeChoice
from fedsmear.configs.schema import StudySettings
from fedsmear.configs.training import BackboneSettings
from fedsmear.errors import UserError
from fedsmear.fusion.result import Fusion
from fedsmear.models.bundle import Bundle
from fedsmear.models.names import stand_in_note
from fedsmear.models.network import Network
from fedsmear.models.pretrained import centre_features, is_centred, starting_network
from fedsmear.models.weights import Weights
from fedsmear.progress import say
from fedsmear.protocol.part import Part
from fedsmear.protocol.plan import PlannedBackbone
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.delivery import Parcel
from fedsmear.server.patient_rule import rule_result
from fedsmear.server.planning import CUT_LR, PLANNERS, WHOLE_LR, InitialState, StudySpec
from fedsmear.slide.healthy import check_healthy
from fedsmear.slide.requests import RULE
from fedsmear.tasks.classification.coordinator.delivery import parcel_of
from fedsmear.tasks.classification.coordinator.freezing import Lookup, check_names, split_off, trains_a_part
from fedsmear.tasks.classification.results import DriftResult


@PLANNERS.adding("classify")
class ClassificationPlanner:
    """Plans backbones, from timm or from a bundle."""

    def open(self, settings: StudySettings, spec: StudySpec, networks: Sequence[Network] = ()) -> InitialState:
        """A new study. `networks` replace the backbones' usual starting points."""
        initial = self._open_recipes(settings, spec, networks, lookups := list[Lookup]())
        check_names(lookups)
        return initial

    def _open_recipes(
        self, settings: StudySettings, spec: StudySpec, networks: Sequence[Network], lookups: list[Lookup]
    ) -> InitialState:
        spec.check(settings)
        if settings.fusion.target_sensitivity is not None and spec.positive is None:
            raise UserError("fusion.target_sensitivity needs exactly two classes. Drop it, or merge classes.")
        check_healthy(spec.classes, spec.positive, settings.patients.healthy)
        if settings.private and (spec.subgroups or spec.group_by):
            raise UserError("Scores by column have no private mechanism. Drop data.group_by.")
        if spec.group_by and not spec.secure_sums:
            raise UserError("Without masks, a group could show one patient. Drop group_by, or privacy.secure_sums.")
        if not settings.recipes:
            return self._open(settings, spec, networks, lookups)
        each = {
            recipe.name: self._open_recipes(settings.under(recipe), spec, (), lookups) for recipe in settings.recipes
        }
        first = next(iter(each.values()))
        alternatives = tuple(initial.plan.backbones for initial in each.values())
        plan = spec.plan(_without_paths(settings), first.plan.backbones, alternatives=alternatives)
        frozen = {part: own for initial in each.values() for part, own in initial.frozen.items()}
        return replace(first, plan=plan, alternatives={name: own.weights for name, own in each.items()}, frozen=frozen)

    def _open(
        self, settings: StudySettings, spec: StudySpec, networks: Sequence[Network], lookups: list[Lookup]
    ) -> InitialState:
        planned, weights, stand_ins, frozen = [], [], [], {}
        for member, backbone in enumerate(settings.backbones):
            network = networks[member] if networks else starting_network(backbone, settings, len(spec.classes))
            if settings.private and not networks:
                centre_features(network)
            part = None
            if trains_a_part(network, settings):
                network, keeps = deepcopy(network) if networks else network, _keeps_statistics(backbone, settings)
                part, frozen[part] = split_off(network, backbone.label, settings, keeps, lookups)
            if settings.personal == "fedbn" and not network.personal_part("fedbn")["parameters"].any():
                raise UserError(f"{backbone.label} has no BatchNorm for a lab to keep. Use personal=head or finetune.")
            if note := stand_in_note(backbone.name):
                say(note)
                stand_ins.append(note)
                backbone = backbone.model_copy(update={"name": network.architecture.backbone})
            weights.append(network.weights())
            planned.append(_planned(backbone, network, weights[-1], settings, part))
        return InitialState(
            spec.plan(_without_paths(settings), planned), weights, {"stand_ins": stand_ins}, frozen=frozen
        )

    def reopen(self, settings: StudySettings, spec: StudySpec, bundle: Bundle, evaluate_only: bool) -> InitialState:
        """A study on a bundle's backbones. One that only evaluates also keeps its heads and fusion."""
        members, heads = bundle.model.backbones, bundle.model.heads
        if recipes := settings.recipes:  # the model has made the choice
            alike = (each for each in recipes if settings.under(each).image.colour == bundle.image.colour)
            recipe = next(alike, recipes[0])
            steps = settings.under(recipe).most_steps(len(spec.labs))
            settings = settings.following(RecipeChoice(name=recipe.name, steps=steps))
        changes: dict[str, Any] = {
            "backbones": tuple(BackboneSettings.model_validate(member.name) for member in members),
            "image": bundle.image,
            "pretrained": True,
            "chosen_from": (),
        }
        if settings.privacy.adaptive and not all(is_centred(member.network) for member in members):
            rate = min(settings.privacy.head_lr, PrivacySettings().head_lr)  # longer steps would wreck its head
            changes["privacy"] = settings.privacy.model_copy(update={"adaptive": False, "head_lr": rate})
        if evaluate_only:
            changes["personal"] = None
            changes["train"] = settings.train.model_copy(update={"freeze": (), "lora": LoraSettings()})
            healthy = tuple(bundle.classes[index] for index in bundle.rule.healthy) if bundle.rule else ()
            changes["patients"] = settings.patients.model_copy(update={"healthy": healthy})
            changes["fusion"] = FusionSettings(tta=members[0].tta)
            kinds = tuple(head.fitted.kind for head in heads)
            changes["heads"] = HeadSettings(kinds=kinds, frozen=len(heads) == len(bundle.model.members))
        initial = self.open(settings.model_copy(update=changes), spec, [member.network for member in members])
        if not evaluate_only:
            return initial
        temperatures = [member.temperature for member in bundle.model.members]
        fusion = Fusion(
            fitness="accuracy",
            temperatures=temperatures,
            weights=list(bundle.model.weights),
            threshold=bundle.threshold,
        )
        done: dict[str, Any] = {"census": {}, "training": {}, "heads": {}, "fusion": fusion.model_dump(mode="json")}
        done["drift"] = DriftResult(usual=bundle.usual.model_dump(mode="json") if bundle.usual else None, labs={})
        done[RULE] = rule_result(bundle.rule)
        return replace(initial, done=done, heads=heads)

    def salvage(self, checkpoint: Checkpoint) -> Parcel:
        """The backbones at equal weights, without heads."""
        plan = checkpoint.plan()
        plan = plan.model_copy(update={"settings": plan.settings.model_copy(update={"heads": HeadSettings()})})
        members = len(plan.members)
        equal = Fusion(fitness="accuracy", temperatures=[1] * members, weights=[1 / members] * members)
        return parcel_of(plan, checkpoint, equal, whole=False)


def _without_paths(settings: StudySettings) -> StudySettings:
    backbones = tuple(backbone.model_copy(update={"weights": None}) for backbone in settings.backbones)
    return settings.model_copy(update={"backbones": backbones})


def _keeps_statistics(backbone: BackboneSettings, settings: StudySettings) -> bool:
    trained_before = settings.pretrained or bool(backbone.weights)  # random weights have no statistics worth keeping
    return settings.train.freeze_batch_norm and settings.personal != "fedbn" and trained_before


def _planned(
    backbone: BackboneSettings, network: Network, weights: Weights, settings: StudySettings, part: Part | None
) -> PlannedBackbone:
    return PlannedBackbone(
        name=backbone.label,
        architecture=network.architecture,
        parameters=len(weights["parameters"]),
        buffers=len(weights["buffers"]),
        features=network.features,
        lr=(settings.train.lr or (CUT_LR if backbone.stride else WHOLE_LR)) * backbone.lr_scale,
        freeze_batch_norm=_keeps_statistics(backbone, settings),
        part=part,
    )
