"""A run's folder: claiming it, knowing whether it is finished, and keeping two processes out of it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from fedsmear import __version__
from fedsmear.errors import UserError
from fedsmear.files import check_unused, read_versioned, write_atomically, write_json

FORMAT = 1


def default_out() -> Path:
    return Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}").resolve()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self._marker = path / "run.json"

    def exists(self) -> bool:
        return self._marker.is_file()

    def facts(self) -> dict[str, Any]:
        if not self.exists():
            raise UserError(f"{self.path} is not a run: it has no run.json.")
        return read_versioned(self._marker, FORMAT)

    def check_free(self) -> None:
        if self.exists():
            mend = "" if self.facts()["finished"] else f", or go on with `fedsmear resume {self.path}`"
            raise UserError(f"{self.path} already holds a run, which is never overwritten. Choose another out={mend}.")
        check_unused(self.path, "Choose another out=.")

    @contextmanager
    def creating(self, config: dict[str, Any], **facts: Any) -> Iterator[Path]:
        """Yields a draft folder, whose files then move in, run.json last: a run that exists can be resumed."""
        self.check_free()
        draft = RunFolder(self.path / ".opening")
        draft.path.mkdir(parents=True)  # fails for the second of two processes
        try:
            write_atomically(draft.config, yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode())
            write_json(draft._marker, {"format": FORMAT, "fedsmear": __version__, "finished": False} | facts)
            yield draft.path
            for file in sorted(draft.path.iterdir(), key=lambda file: file == draft._marker):
                file.rename(self.path / file.name)
        finally:
            shutil.rmtree(draft.path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            held = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise UserError(f"Another process is working on {self.path}. Wait for it, or stop it.") from error
        with held:
            yield

    def finish(self) -> None:
        write_json(self._marker, self.facts() | {"finished": True})
        shutil.rmtree(self.path / "checkpoint", ignore_errors=True)

    def abandon(self) -> None:
        for file in (self._marker, self.config, self.path / ".lock"):
            file.unlink(missing_ok=True)
