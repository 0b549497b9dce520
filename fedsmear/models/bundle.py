"""The saved model: safetensors, XGBoost JSON and one JSON manifest."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError

from fedsmear.configs.schema import ImageSettings
from fedsmear.errors import UserError
from fedsmear.files import read_versioned, write_json
from fedsmear.models.drift import Usual
from fedsmear.models.members import Blend

FORMAT = 2
MANIFEST = "manifest.json"
NOTICE = "Research software, not a medical device."


@dataclass(frozen=True)
class Bundle:
    classes: tuple[str, ...]
    positive: int | None
    image: ImageSettings
    model: Blend
    threshold: float | None
    privacy: dict[str, Any]
    synthetic: bool = False
    usual: Usual | None = None

    @property
    def positive_name(self) -> str | None:
        return None if self.positive is None else self.classes[self.positive]

    def save(self, folder: Path) -> None:
        manifest = {
            "classes": self.classes,
            "positive": self.positive_name,
            "preprocessing": self.image.model_dump(mode="json"),
            "threshold": self.threshold,
            "privacy": self.privacy,
            "synthetic": self.synthetic,
            "drift": self.usual and self.usual.model_dump(mode="json"),
            "model": self.model.save(folder, {}),
        }
        write_manifest(folder, manifest)

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Self:
        with opened_manifest(folder) as manifest:
            classes = tuple(manifest["classes"])
            return cls(
                classes=classes,
                positive=None if manifest["positive"] is None else classes.index(manifest["positive"]),
                image=ImageSettings.model_validate(manifest["preprocessing"]),
                model=Blend.load(folder, manifest["model"], device, {}),
                threshold=manifest["threshold"],
                privacy=manifest["privacy"],
                synthetic=manifest["synthetic"],
                usual=Usual.model_validate(manifest["drift"]) if manifest.get("drift") else None,
            )


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    write_json(folder / MANIFEST, {"format": FORMAT, "notice": NOTICE} | manifest)


@contextmanager
def opened_manifest(folder: Path) -> Iterator[dict[str, Any]]:
    if not (folder / MANIFEST).is_file():
        raise UserError(f"{folder} is not a model: it has no {MANIFEST}. Give the `model` folder of a run.")
    try:
        yield read_versioned(folder / MANIFEST, FORMAT)
    except (KeyError, ValueError, TypeError, IndexError, RuntimeError, OSError, SafetensorError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"The model in {folder} is damaged or incomplete ({reason}). Copy it again.") from error
