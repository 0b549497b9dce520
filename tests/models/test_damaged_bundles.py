import hashlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import fedsmear
from fedsmear.models.bundle import load_bundle

FORMATS = Path(__file__).parents[1] / "formats"
CELL = FORMATS / "1/synthetic-cell.png"


def refused(model, file):
    with pytest.raises(fedsmear.UserError, match=f"{re.escape(file)}.* damaged|damaged.*{re.escape(file)}"):
        fedsmear.predict(model, CELL)


@pytest.mark.parametrize("stored", ["3/model", "2/detector"])
def test_any_changed_cut_or_missing_file_is_named(stored, tmp_path):
    load_bundle(FORMATS / stored, torch.device("cpu")).save(tmp_path)
    manifest = tmp_path / "manifest.json"
    files, text = [file for file in tmp_path.iterdir() if file != manifest], manifest.read_text()
    for file in files:
        whole = file.read_bytes()
        assert json.loads(text)["checksums"][file.name] == hashlib.sha256(whole).hexdigest()
        for content in (whole[:-4] + bytes([whole[-4] ^ 1]) + whole[-3:], whole[:100]):
            file.write_bytes(content)
            refused(tmp_path, file.name)
        file.unlink()
        refused(tmp_path, file.name)
        file.write_bytes(whole)
    for changed in (text.replace('"synthetic": true', '"synthetic": false'), text.replace("checksums", "checksumz")):
        manifest.write_text(changed)
        refused(tmp_path, "manifest.json")
    manifest.write_text(text, newline="\r\n")
    fedsmear.predict(tmp_path, CELL)


@pytest.mark.parametrize(
    ("stored", "name", "part", "value"),
    [
        ("1/model", "test_resnet@2.safetensors", "head.weight", np.nan),
        ("1/model", "test_resnet@2.safetensors", "running_var", -1),  # finite, but its root is not
        ("2/heads", "test_resnet@2.mlp.safetensors", "hidden", np.inf),
        ("2/detector", "best.safetensors", "conv.weight", np.nan),
        ("2/detector", "best.safetensors", "running_var", -1),
    ],
)
def test_a_bundle_without_checksums_is_refused_if_it_is_not_finite(stored, name, part, value, tmp_path):
    model = shutil.copytree(FORMATS / stored, tmp_path / "model")
    arrays = safetensors.numpy.load_file(model / name)
    key = min(key for key in arrays if key.endswith(part))
    safetensors.numpy.save_file(arrays | {key: np.full_like(arrays[key], value)}, model / name)
    refused(model, name)
    (model / name).write_bytes(b"cut")
    refused(model, name)
