"""Each round's figures as TensorBoard events."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


def log_round(folder: Path, model: str, figures: Mapping[str, Any]) -> None:
    """Appends the floats among one round's `figures` to the events of `model`."""
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder / model)) as writer:
        for name, value in figures.items():
            if isinstance(value, float):
                writer.add_scalar(name.replace("_", "/", 1), value, figures["round"])
