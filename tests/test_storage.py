"""A full disk, a damaged file, a kill and a power cut lose nothing."""

import errno
import os
import pickle
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import fedsmear
from fedsmear import UserError, files, folders
from fedsmear.cli.main import main
from fedsmear.client.release_log import ReleaseLog
from fedsmear.data.cache import PixelCache
from fedsmear.faults import Damaged, DiskFull, explained
from fedsmear.sealed import read_arrays, read_sealed, write_arrays
from fedsmear.server.study import RUNNERS
from fedsmear.tasks.classification.task import TEST
from tests.helpers import TINY, files_in

pytestmark = pytest.mark.slow

WORDS = (*TINY, "heads=[naive_bayes]", "privacy.secure_sums=true")


@contextmanager
def no_file_beyond(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def stopped(smears, tmp_path_factory):
    """A run that was stopped before its test, and the model that it would have given."""
    folder = tmp_path_factory.mktemp("stopped")
    fedsmear.simulate(*WORDS, f"data.root={smears}", f"out={folder / 'whole'}")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt, match=f"resume {folder / 'run'}`"):
        patch.setitem(RUNNERS.entries, TEST, interrupt)
        fedsmear.simulate(*WORDS, f"data.root={smears}", f"out={folder / 'run'}")
    return folder / "run", files_in(folder / "whole/model")


def test_each_writer_names_a_full_disk(tmp_path):
    log, cache = ReleaseLog(tmp_path / "log.sqlite"), PixelCache(64, tmp_path)
    writers = {
        "weights": lambda: write_arrays(tmp_path / "weights", {"a": np.zeros(9999)}),
        "table": lambda: files.write_csv(tmp_path / "table", ["a"], [[1]] * 9999),
        "log.sqlite": lambda: log.add({"outcome": "done", "a": "a" * 99999}),
        "decoded images": lambda: cache.append(np.zeros((64, 64, 3), np.uint8)),
    }
    for name, write in writers.items():
        with pytest.raises(DiskFull, match=f"{name}.* full .* Free some space"), no_file_beyond(5000):
            write()
    cache.close()
    assert not log.verified() and [file.name for file in tmp_path.iterdir()] == ["log.sqlite"]


@pytest.mark.parametrize("place", ["optimiser-0", "cohorts", "model"])
def test_a_run_goes_on_to_the_same_model_after_a_full_disk(place, stopped, smears, tmp_path, monkeypatch, capsys):
    def flush(path, real=files.flush):
        if path.parent.name == place:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(path)

    with monkeypatch.context() as patch:
        patch.setattr(files, "flush", flush)
        assert main(["simulate", *WORDS, f"data.root={smears}", f"out={tmp_path}"]) == 1
    cause, mend = capsys.readouterr().err.splitlines()[-2:]
    assert cause.startswith("fedsmear: Cannot write") and "disk is full" in cause and "train.lr" not in cause
    assert mend == f"Go on with `fedsmear resume {tmp_path}`."
    fedsmear.resume(tmp_path)
    assert files_in(tmp_path / "model") == stopped[1]


def test_any_damage_to_a_checkpoint_is_refused_by_name(stopped, tmp_path):
    run = shutil.copytree(stopped[0], tmp_path / "run")
    kept = {file: file.read_bytes() for file in (run / "checkpoint").rglob("*") if file.is_file()}
    kept = {file: content for file, content in kept.items() if "cohorts" not in file.parts or file == max(kept)}
    assert {file.suffix for file in kept} >= {".json", ".safetensors"}
    for file, whole in kept.items():
        digit = max(whole.rfind(b"1", 0, -30), whole.find(b"3"))
        flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (digit, len(whole) - 18)]
        for damage in (b"", whole[: len(whole) // 2], b"{}", b"[1]", b"null", b"[" * 9999, *flipped):
            file.write_bytes(damage)
            with pytest.raises(Damaged, match=f"{file.name} is damaged. Restore"):
                fedsmear.resume(run)
        file.write_bytes(whole)
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("size: 24", "size: 25"))
    with pytest.raises(Damaged, match=r"config\.yaml is no longer"):
        fedsmear.resume(run)
    (run / "checkpoint/backbone-0.safetensors").rename(tmp_path / "away")
    with pytest.raises(Damaged, match="is missing"):
        fedsmear.resume(run)


def test_a_labs_damaged_file_is_named(stopped, tmp_path):
    run = shutil.copytree(stopped[0], tmp_path / "run")
    next(run.glob("labs/lab 2/cache/*/plan.json")).write_text("{}")
    with pytest.raises(Damaged, match=r"lab 2.*plan\.json is damaged"):
        fedsmear.resume(run)
    (run / "labs/ledger.sqlite").write_bytes(b"x" * 9999)
    with pytest.raises(Damaged, match=r"ledger\.sqlite is damaged"):
        fedsmear.resume(run)


def test_a_checkpoint_without_checksums_resumes_and_drafts_are_swept(stopped, tmp_path):
    run = shutil.copytree(stopped[0], tmp_path / "run")
    for file in filter(Path.is_file, (run / "checkpoint").rglob("*")):
        if file.suffix == ".safetensors":
            safetensors.numpy.save_file(*(lambda arrays, notes: (arrays, file, notes or None))(*read_arrays(file)))
        else:
            files.write_json(file, read_sealed(file))
    files.write_atomically(run / "model/.0123.draft", b"half")
    fedsmear.resume(run)
    assert files_in(run / "model") == stopped[1]


@pytest.mark.parametrize("moved", range(3))
def test_a_folder_whose_filling_was_killed_is_filled_again(moved, tmp_path, monkeypatch):
    folder, killed, renamed = tmp_path / "new", tmp_path / "killed", []

    def rename(path, target, real=Path.rename):
        if len(renamed) == moved:
            shutil.copytree(folder, killed)  # all that a kill at this moment would leave
        renamed.append(real(path, target))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename)
        with folders.filling(folder, last="a") as draft:
            for name in ("a", "b/c", "d"):
                files.write_atomically(draft / name, b"old")
    assert not (killed / "a").exists()
    (killed / "mine").touch()
    with pytest.raises(UserError, match="not an empty folder"), folders.filling(killed):
        pass
    (killed / "mine").unlink()
    with folders.filling(killed) as draft:
        (draft / "e").touch()
        with pytest.raises(UserError, match="Another process"), folders.filling(killed):
            pass
    assert [path.name for path in killed.iterdir()] == ["e"]


def test_commands_start_again_where_a_kill_left_a_draft(smears, tmp_path, capsys):
    commands = {
        "run": ["simulate", *TINY, "train.rounds=1", f"data.root={smears}", f"out={tmp_path / 'run'}"],
        "lab": ["lab", "init", "--name", "A", "--data", smears, "--dp", "optional", "--home", tmp_path / "lab"],
        "hub": ["coordinator", "init", "--address", "127.0.0.1:8443", "--home", tmp_path / "hub"],
        "cells": ["data", "synthetic", tmp_path / "cells", "--patients", 1],
    }
    for name in commands:
        files.write_atomically(tmp_path / name / ".opening/files/keys.json", b"{")
    assert main(["resume", str(tmp_path / "run")]) == 1 and "give the first command again" in capsys.readouterr().err
    for name, words in commands.items():
        assert main([str(word) for word in words]) == 0 and not (tmp_path / name / ".opening").exists()
    assert (tmp_path / "lab").stat().st_mode & 0o777 == 0o700


def test_a_file_is_flushed_before_it_is_named_and_its_folders_after(tmp_path, monkeypatch):
    file, flushed = tmp_path / "a/b/keys.json", []
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append((os.fstat(descriptor).st_ino, file.exists())))
    files.write_atomically(file, b"key")
    order = [(tmp_path, False), (tmp_path / "a", False), (file, False), (file.parent, True)]
    assert flushed == [(path.stat().st_ino, named) for path, named in order]


def test_too_little_memory_is_a_users_error_and_a_bug_is_not():
    with pytest.raises(UserError, match="not enough memory"), explained():
        np.empty(10**18, np.uint8)
    with pytest.raises(RuntimeError), explained():
        raise RuntimeError("a bug")
    assert pickle.loads(pickle.dumps(fedsmear.simulate)) is fedsmear.simulate
