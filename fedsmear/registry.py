"""Tables that definitions add themselves to, so that no list of them has to be kept by hand."""

import pkgutil
import threading
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")
Defined = TypeVar("Defined", bound=Callable[..., object])
_loading = threading.RLock()  # simulated labs are threads, and all ask at once


class Registry(Mapping[Key, Value]):
    """A table that fills on first use and is then closed, so that nothing from the wire can add to it.

    It imports `part` of each module in `package`, with all that lies inside. Without a `part` it imports them whole.
    """

    def __init__(self, package: str, part: str = "") -> None:
        self._package, self._part, self._closed = package, part, False
        self._entries: dict[Key, Value] = {}

    def add(self, key: Key, value: Value) -> Value:
        """Enters `value` and returns it. A key is entered once."""
        if self._closed or key in self._entries:
            raise RuntimeError(f"{key} is defined twice, or after its registry was first used")
        self._entries[key] = value
        return value

    def adding(self, key: Key) -> Callable[[Defined], Defined]:
        """A decorator that enters a function or class under `key`."""
        return lambda defined: self.add(key, defined)  # type: ignore[arg-type, return-value]

    @property
    def entries(self) -> dict[Key, Value]:
        """The whole table."""
        if not self._closed:
            with _loading:
                for name in _modules_in(self._package):
                    _import_whole(f"{name}.{self._part}" if self._part else name)
                self._closed = True
        return self._entries

    def __getitem__(self, key: Key) -> Value:
        return self.entries[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def _modules_in(name: str) -> list[str]:
    return [found.name for found in pkgutil.iter_modules(getattr(import_module(name), "__path__", []), f"{name}.")]


def _import_whole(name: str) -> None:
    for inner in _modules_in(name) if find_spec(name) else ():
        _import_whole(inner)
