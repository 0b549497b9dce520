"""The models in a lab's folder: its studies', and those that its staff put into `models/`."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from fedsmear.client.deploy.home import LabHome
from fedsmear.client.deploy.index import storable
from fedsmear.configs.task_rules import TASK_RULES
from fedsmear.errors import UserError
from fedsmear.files import read_versioned
from fedsmear.models.manifest import MANIFEST, opened_manifest, task_in
from fedsmear.protocol.plan import FORMAT


@dataclass(frozen=True)
class LabModel:
    """A model as its manifest describes it. A study's model has the study's id."""

    id: str
    title: str
    folder: Path
    made: datetime
    task: str
    classes: tuple[str, ...]
    of_study: bool

    @property
    def noun(self) -> str:
        """Its kind in a word."""
        return TASK_RULES[self.task].noun


def lab_models(home: LabHome) -> list[LabModel]:
    """Every model whose manifest can be read, newest first."""
    results, models = home.folder / "results", list[LabModel]()
    for pattern in ("results/*/model", "personal/*", "models/*", "models/*/model"):
        for folder in home.folder.glob(pattern):
            place, name = folder.relative_to(home.folder).parts[:2]
            title = (
                storable(name)
                if place == "models"
                else _title(results / name) + ", personalised" * (place == "personal")
            )
            own_id = name if place == "results" else hashlib.sha256(bytes(Path(place, name))).hexdigest()[:16]
            with suppress(UserError), opened_manifest(folder, verify=False) as manifest:
                made = datetime.fromtimestamp((folder / MANIFEST).stat().st_mtime)
                kind = task_in(manifest), tuple(manifest["classes"])
                models.append(LabModel(own_id, title, folder, made, *kind, of_study=place == "results"))
    return sorted(models, key=lambda model: model.made, reverse=True)


def _title(results: Path) -> str:
    with suppress(UserError, OSError):  # release 0.1.0 kept no plan
        if title := read_versioned(results / "plan.json", FORMAT).get("description", {}).get("title"):
            return str(title)
    return f"Study {results.name}"


def find_model(home: LabHome, typed: str) -> LabModel:
    """The model with that id, or the newest with that title."""
    # The coordinator chooses titles, so an id comes first.
    if fitting := [model for model in lab_models(home) if typed in (model.id, model.title)]:
        return min(fitting, key=lambda model: model.id != typed)
    raise UserError(f"This lab has no model {typed}. `fedsmear lab models` lists them.")
