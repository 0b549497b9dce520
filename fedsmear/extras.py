"""Optional dependencies."""

from importlib.util import find_spec

from fedsmear.errors import UserError


def require(extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise UserError(f"This needs fedsmear's {extra} extra. In the clone, run: pip install '.[{extra}]'")
