"""A SQLite file whose transactions survive a crash, and exclude each other across processes."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from fedsmear.files import check_format


class Database:
    def __init__(self, file: Path, version: int, tables: dict[str, str]) -> None:
        self._file = file
        with self.transaction() as sql:
            (found,) = sql.execute("PRAGMA user_version").fetchone()
            check_format(file, found, version)
            if found < version:  # a later format only ever adds tables
                for name, columns in tables.items():
                    sql.execute(f"CREATE TABLE IF NOT EXISTS {name} ({columns})")
                sql.execute(f"PRAGMA user_version = {version}")

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self._file, timeout=120, isolation_level=None)) as sql:
            sql.execute("PRAGMA synchronous = EXTRA")
            sql.execute("BEGIN IMMEDIATE")
            yield sql
            sql.execute("COMMIT")  # an exception skips this, and closing rolls back
