"""Pretrained weights that are carried to a machine without internet: fetching them, and finding them there."""

import os
from pathlib import Path

import safetensors.torch
import timm

from fedsmear.configs.schema import StudySettings
from fedsmear.errors import UserError
from fedsmear.files import write_atomically
from fedsmear.models.names import timm_name
from fedsmear.plugins import OWN

FOLDER, VARIABLE = "~/.fedsmear/weights", "FEDSMEAR_WEIGHTS"


def carried_weights(name: str) -> Path | None:
    """The file that was carried in for a timm model, if there is one."""
    file = Path(os.environ.get(VARIABLE) or FOLDER).expanduser() / _file_name(name)
    return file if os.path.isfile(file) else None  # noqa: PTH113, since a service may be barred from its home


def fetch_weights(study: StudySettings, folder: Path) -> list[Path]:
    """Adds to a folder what the study would download, whichever recipe it chose. Returns those files."""
    if "backbones" not in study.rules.own_settings:
        return []
    names = [
        timm_name(backbone.name)
        for choice in [study.under(recipe) for recipe in study.recipes] or [study]
        for backbone in choice.backbones
        if choice.pretrained and not backbone.weights and not backbone.name.startswith(OWN)
    ]
    files = {folder / _file_name(name): name for name in names}
    for file, name in files.items():
        try:
            weights = timm.create_model(name, pretrained=True).state_dict()
        except Exception as error:  # the hub, safetensors and torch each raise their own kinds
            reason = " ".join(str(error).split())[:140]
            raise UserError(f"Could not download {name} ({reason}).\nRun this on a machine with internet.") from error
        write_atomically(file, safetensors.torch.save({key: each.contiguous() for key, each in weights.items()}))
    return list(files)


def _file_name(name: str) -> str:
    """With timm's tag, so that `resnet18` and `resnet18.a1_in1k` are one file, and other weights another."""
    architecture, tag = timm.models.split_model_name_tag(name)
    tag = tag or getattr(timm.get_pretrained_cfg(architecture), "tag", "")
    return ".".join(filter(None, (architecture, tag, "safetensors")))
