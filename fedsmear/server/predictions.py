"""Having the labs run the kept models, so that the questions that follow need carry no weights."""

from typing import Literal

from fedsmear.progress import progress_bar
from fedsmear.protocol.requests import Predict, shapes_of
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.federation import Federation


def have_labs_predict(
    federation: Federation,
    checkpoint: Checkpoint,
    split: Literal["validation", "test"],
    personal: bool = False,
    prior: tuple[float, ...] = (),
) -> None:
    with progress_bar(split.capitalize(), len(federation.plan.backbones), "models") as bar:
        for member in range(len(federation.plan.backbones)):
            arrays = checkpoint.final(member)
            federation.broadcast(
                Predict(member=member, split=split, shapes=shapes_of(arrays), personal=personal, prior=prior), arrays
            )
            bar.update()
