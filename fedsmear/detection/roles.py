"""Which classes are parasites, red cells and white cells."""

import re
from collections.abc import Sequence

from fedsmear.configs.base import Frozen
from fedsmear.configs.detect import DetectSettings
from fedsmear.errors import UserError, some

USUAL_NAMES = {
    "parasites": r"(malaria)?(infected|parasiti[sz]ed)(rbc|red|blood|cell)*|(malaria)?parasite|malaria|plasmodium.*"
    r"|ring|trophozoite|schizont|gametocyte|p?(falciparum|vivax|ovale|malariae|knowlesi)",
    "red_cells": r"(uninfected)?(rbc|red(blood)?cell|erythrocyte)|uninfected(cell)?",
    "white_cells": r"wbc|white(blood)?cell|leu[ck]ocyte",
}


class Roles(Frozen):
    """Class numbers."""

    parasites: tuple[int, ...]
    red_cells: tuple[int, ...]
    white_cells: tuple[int, ...]


def roles_of(classes: Sequence[str], settings: DetectSettings) -> Roles:
    bare = [_bare(name) for name in classes]
    named = {role: getattr(settings, role) for role in USUAL_NAMES}
    taken = [_bare(name) for names in named.values() for name in names or ()]
    if len(set(taken)) < len(taken) or not set(taken) <= set(bare):
        raise UserError(
            f"detect.parasites, red_cells and white_cells must name different classes of {some(classes, 10)}."
        )

    def has_role(name: str, role: str) -> bool:
        if named[role] is not None:
            return name in map(_bare, named[role])
        return name not in taken and bool(re.fullmatch(f"({USUAL_NAMES[role]})s?", name))

    return Roles(**{role: tuple(i for i, name in enumerate(bare) if has_role(name, role)) for role in USUAL_NAMES})


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
