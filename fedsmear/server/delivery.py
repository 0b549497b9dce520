"""Saving the model, and handing it to the labs."""

from typing import NamedTuple

from fedsmear.arrays import Arrays
from fedsmear.models.bundle import Bundle
from fedsmear.models.detector.bundle import DetectorBundle
from fedsmear.protocol.request import Broadcast
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.client_manager import StudyFailed
from fedsmear.server.federation import Federation


class Parcel(NamedTuple):
    """A final model, as a bundle and as the broadcast from which labs build the same."""

    bundle: Bundle | DetectorBundle
    request: Broadcast
    weights: Arrays


def is_synthetic(checkpoint: Checkpoint) -> bool:
    """Whether the study is known to be of made-up images."""
    return bool(checkpoint.stage("notes", dict).get("synthetic", False))


def deliver(federation: Federation, parcel: Parcel) -> None:
    """Saves the model in the run's folder, and sends it to every lab that is there."""
    parcel.bundle.save(folder := federation.checkpoint.run / "model")
    reached = federation.broadcast(parcel.request, parcel.weights)
    if not reached:
        raise StudyFailed(f"The model is in {folder}, but no lab could take it. Resume to try again.")
    for lab in sorted(set(federation.plan.labs) - set(reached)):
        federation.checkpoint.record(f"{lab} did not get the model. A study with evaluate_only=true hands it over.")
