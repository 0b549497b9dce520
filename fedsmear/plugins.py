"""What other packages add through entry points. Nothing of theirs is imported until a study names it."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from fedsmear.errors import UserError

Kind = Literal["strategies", "backbones", "partitioners"]


@cache
def installed(kind: Kind) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=f"fedsmear.{kind}")}


def load(kind: Kind, name: str) -> Any:
    try:
        return installed(kind)[name].load()
    except Exception as error:
        raise UserError(f"The plugin {name} could not be loaded ({type(error).__name__}: {error}).") from error
