"""What other packages add: optional extras, and plugins, which are not imported until a study names them."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from typing import Any, Literal

from fedsmear.errors import UserError

Kind = Literal["strategies", "backbones", "partitioners"]


@cache
def installed(kind: Kind) -> dict[str, EntryPoint]:
    """The entry points of one kind, by name, without importing them."""
    return {entry.name: entry for entry in entry_points(group=f"fedsmear.{kind}")}


def load(kind: Kind, name: str) -> Any:
    """Imports an installed plugin."""
    try:
        return installed(kind)[name].load()
    except Exception as error:
        raise UserError(f"The plugin {name} could not be loaded ({type(error).__name__}: {error}).") from error


def require(extra: str, *modules: str) -> None:
    """Raises, naming the extra to install, unless all the modules can be imported."""
    if not all(map(find_spec, modules)):
        raise UserError(f"This needs fedsmear's {extra} extra. In the clone, run: pip install '.[{extra}]'")
