"""Which classes are parasites, red cells and white cells."""

import re
from collections.abc import Sequence

from fedsmear.configs.base import Frozen
from fedsmear.configs.detect import DetectSettings
from fedsmear.errors import UserError, some

SPECIES = "(p|plasmodium)?(falciparum|vivax|ovale|malariae|knowlesi)"
STAGE = "(early|late)?(ring|trophozoite|schizont|gametocyte)(stage|form)?"
USUAL_NAMES = {
    "parasites": f"(malaria)?(infected|parasiti[sz]ed)(rbc|red|blood|cell)*|(malaria)?parasite|malaria|plasmodium"
    f"|({SPECIES})?{STAGE}|{SPECIES}",
    "red_cells": "((un|non|not)infected)?(rbc|red(blood)?cell|erythrocyte)|(un|non|not)infected(cell)?",
    "white_cells": "wbc|white(blood)?cell|leu[ck]ocyte",
}
NEITHER = "(platelet|thrombocyte|art[ie]fact|debris)s?"


class Roles(Frozen):
    """The numbers of the classes that have each role."""

    parasites: tuple[int, ...]
    red_cells: tuple[int, ...]
    white_cells: tuple[int, ...]


def roles_of(classes: Sequence[str], settings: DetectSettings) -> Roles:
    """The roles that the settings name, and otherwise those that the classes' usual names suggest."""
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

    found = {role: tuple(i for i, name in enumerate(bare) if has_role(name, role)) for role in USUAL_NAMES}
    placed = {index for own in found.values() for index in own}
    if not taken and any(index not in placed and not re.fullmatch(NEITHER, name) for index, name in enumerate(bare)):
        found["parasites"] = ()  # the strange class may be one too, and leaving it out would understate the load
    return Roles(**found)


def describe_roles(classes: Sequence[str], roles: Roles) -> str:
    """A sentence on which classes the parasitaemia counts, or why there is none."""
    parasites, red, white = (", ".join(classes[index] for index in own) for _, own in roles)
    if parasites and (red or white):
        return f"Parasitaemia counts {parasites} against {red or white}."
    return (
        "There is no parasitaemia: it needs parasite classes, and red or white cells. If these are among "
        f"{some(classes, 10)}, train with detect.parasites and detect.red_cells or detect.white_cells."
    )


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
