"""All that is taken from Ultralytics: its model, its loss and its weight files. Never its trainer or its loaders."""

import os
import re
import threading
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import yaml
from PIL import Image

from fedsmear.errors import UserError
from fedsmear.models.architecture import DetectorArchitecture

REPORTING = ("sync", "clearml", "comet", "dvc", "mlflow", "raytune", "tensorboard", "wandb")
_building = threading.Lock()  # it sets class attributes as it builds


def is_installed() -> bool:
    """Whether the optional Ultralytics package is there."""
    return find_spec("ultralytics") is not None


@cache
def _library() -> Any:
    """Importing it replaces `Image.open` and `torch.save`, and limits the threads of child processes."""
    if not is_installed():
        raise UserError("A detector needs Ultralytics, which is AGPL. In the clone, run: pip install '.[detect]'")
    image_open, save = Image.open, torch.save
    with patch.dict(os.environ, YOLO_VERBOSE="false"), np.printoptions():
        import ultralytics.cfg
        import ultralytics.nn.tasks
        import ultralytics.utils.loss
    Image.open, torch.save = image_open, save
    if any(ultralytics.utils.SETTINGS.get(key) for key in REPORTING):
        ultralytics.utils.SETTINGS.update({key: False for key in REPORTING if key in ultralytics.utils.SETTINGS})
    return ultralytics


def build_model(architecture: DetectorArchitecture) -> Any:
    """An Ultralytics detection model with random weights."""
    family, scale = architecture.backbone[:-1], architecture.backbone[-1]
    with _building:
        library = _library()
        # By its full path: asked by name, it would take a file from the working folder first.
        described = files("ultralytics") / "cfg/models" / re.sub("^yolo", "", family) / f"{family}.yaml"
        layers = yaml.safe_load(described.read_bytes())
        depth, width, most = layers["scales"][scale]
        scales = {scale: [architecture.depth or depth, architecture.width or width, most]}
        chosen = {"nc": architecture.classes, "scale": scale, "scales": scales}
        model = library.nn.tasks.DetectionModel(layers | chosen, verbose=False)
        model.args = library.cfg.get_cfg()
    model.model[-1].dynamic = True  # or a graph would keep the places of the last image that it saw
    return model


def loss_for(model: Any) -> Any:
    """The Ultralytics loss for such a model."""
    return _library().utils.loss.v8DetectionLoss(model)


def read_checkpoint(file: Path) -> dict[str, torch.Tensor]:
    """An Ultralytics .pt file, through its list of allowed classes, so that no code in the file runs."""
    with _building:
        checkpoint, _ = _library().nn.tasks.torch_safe_load(file.resolve(strict=True), safe_only=True)
    model = checkpoint.get("ema") or checkpoint.get("model") or checkpoint
    return dict(model.state_dict() if isinstance(model, torch.nn.Module) else model)
