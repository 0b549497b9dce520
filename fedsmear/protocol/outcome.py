"""The bundle that a study ends with. Each side builds it from the plan, so no file name crosses the wire."""

from collections.abc import Sequence

from fedsmear.models.bundle import Bundle
from fedsmear.models.members import Backbone, Blend
from fedsmear.models.network import Network
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.promise import model_guarantee
from fedsmear.protocol.requests import Deliver
from fedsmear.report.metrics import FUSED


def attach(weights: Sequence[Arrays]) -> Arrays:
    return {f"{member}.{kind}": vector for member, each in enumerate(weights) for kind, vector in each.items()}


def bundle_of(plan: Plan, result: Deliver, attached: Arrays) -> Bundle:
    members = []
    for member, backbone in enumerate(plan.backbones):
        network = Network(backbone.architecture)
        network.load_weights({kind: attached[f"{member}.{kind}"] for kind in ("parameters", "buffers")})
        members.append(Backbone(backbone.name, network, result.temperatures[member], plan.settings.fusion.tta))
    model = Blend(FUSED, members, result.weights)
    return Bundle(
        plan.classes,
        plan.positive,
        plan.settings.image,
        model,
        result.threshold,
        model_guarantee(plan),
        result.synthetic,
    )
