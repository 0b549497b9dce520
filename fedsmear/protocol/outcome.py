"""The bundle that a study ends with. Each side builds it from the plan, so no file name crosses the wire."""

from collections.abc import Sequence
from dataclasses import replace

from fedsmear.heads.fitted import prefixed, under
from fedsmear.models.bundle import Bundle
from fedsmear.models.members import Backbone, Ensemble, Head
from fedsmear.models.network import Network
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.promise import model_guarantee
from fedsmear.protocol.requests import Deliver, heads_in
from fedsmear.report.metrics import FUSED


def attach(weights: Sequence[Arrays]) -> Arrays:
    return {name: array for member, each in enumerate(weights) for name, array in prefixed(f"{member}.", each).items()}


def members_on(plan: Plan, member: int, network: Network, arrays: Arrays) -> list[Backbone | Head]:
    """Uncalibrated, and in the order of `plan.members`."""
    backbone = Backbone(plan.backbones[member].name, network, tta=plan.settings.fusion.tta)
    heads = [Head(backbone, fitted) for fitted in heads_in(plan, member, arrays)]
    return [*heads] if plan.settings.heads.replace_backbones else [backbone, *heads]


def bundle_of(plan: Plan, result: Deliver, attached: Arrays) -> Bundle:
    members = []
    for member, backbone in enumerate(plan.backbones):
        network, arrays = backbone.network(), under(f"{member}.", attached)
        network.load_weights(arrays)
        members += members_on(plan, member, network, arrays)
    calibrated = [replace(each, temperature=value) for each, value in zip(members, result.temperatures, strict=True)]
    return Bundle(
        plan.classes,
        plan.positive,
        plan.settings.image,
        Ensemble(FUSED, calibrated, result.weights),
        result.threshold,
        model_guarantee(plan),
        result.synthetic,
        result.usual,
    )
