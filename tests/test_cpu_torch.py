"""cpu_torch.py, in an empty environment, against wheels that only pretend to be torch."""

import os
import subprocess
import venv
import zipfile
from pathlib import Path

import pytest
import uv

import cpu_torch


def write_wheels(folder):
    """An index and a folder of wheels at once, with one release that is too new."""
    for name, version in (("torch", "2.14.1+cpu"), ("torch", "9.0.0+cpu"), ("torchvision", "0.29.1+cpu")):
        (folder / name).mkdir(parents=True, exist_ok=True)
        file, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
        with zipfile.ZipFile(file, "w") as wheel:
            head = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            wheel.writestr(f"{info}/METADATA", f"{head}Requires-Dist: left-to-pip\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
        with (folder / name / "index.html").open("a") as page:
            page.write(f'<a href="../{file.name}">{file.name}</a>')
    return folder


@pytest.fixture
def run(tmp_path):
    """Runs the script with FEDSMEAR_TORCH, and gives what it printed and installed. uv may open no connection."""
    venv.create(home := tmp_path / "env", symlinks=True)
    site = next(home.glob("lib/*/site-packages"))
    (site / "uv").symlink_to(Path(uv.__file__).parent)
    (home / "bin/uv").symlink_to(uv.find_uv_bin())

    def run(choice):
        environment = {"PATH": os.defpath, "UV_OFFLINE": "1", "UV_NO_CONFIG": "1", "FEDSMEAR_TORCH": str(choice)}
        printed = subprocess.check_output([home / "bin/python", cpu_torch.__file__], env=environment, text=True)
        return printed, sorted(each.stem for each in site.glob("*.dist-info"))

    return run


@pytest.mark.parametrize("named", [str, Path.as_uri], ids=["folder", "index"])
def test_the_pair_comes_from_a_named_place_and_then_stays(run, tmp_path, named):
    for choice in (named(write_wheels(tmp_path / "my wheels")), "cpu"):
        printed, installed = run(choice)
        assert "torch 2.14.1+cpu is installed" in printed
        assert installed == ["torch-2.14.1+cpu", "torchvision-0.29.1+cpu"]


def test_without_a_whole_pair_it_says_so_and_leaves_both_to_pip(run, tmp_path):
    next(write_wheels(tmp_path / "wheels").glob("torchvision-*")).unlink()
    for choice in (tmp_path / "wheels", "cpu"):
        printed, installed = run(choice)
        assert "pip takes the default build" in printed and not installed


@pytest.mark.parametrize(
    ("choice", "platform", "gpu", "looks"),
    [
        ("auto", "linux", False, True),
        ("auto", "linux", True, False),
        ("auto", "darwin", False, False),
        ("cpu", "linux", True, True),
        ("default", "linux", False, False),
    ],
)
def test_only_linux_without_a_gpu_looks_unasked(monkeypatch, choice, platform, gpu, looks):
    monkeypatch.setattr(cpu_torch.sys, "platform", platform)
    monkeypatch.setattr(cpu_torch, "has_gpu", lambda: gpu)
    assert (cpu_torch.source(choice) is not None) == looks


def test_a_mistyped_choice_is_refused():
    with pytest.raises(SystemExit, match="FEDSMEAR_TORCH is defualt"):
        cpu_torch.source("defualt")
