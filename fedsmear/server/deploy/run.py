"""Starting and resuming a study on real labs."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedsmear.configs import compose
from fedsmear.configs.schema import DeployedSettings
from fedsmear.detection.bundle import DetectorBundle
from fedsmear.errors import UserError, some
from fedsmear.models.bundle import Bundle
from fedsmear.progress import say
from fedsmear.protocol.grid import COORDINATOR, context_of
from fedsmear.protocol.promise import describe
from fedsmear.report.publish import read_results
from fedsmear.runfolder import RunFolder, default_out
from fedsmear.server.app import app
from fedsmear.server.attendance import FaultTolerance, StudyFailed
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.delivery import salvage
from fedsmear.server.deploy.desk import LinkDown, SuperLinkGrid, link_status
from fedsmear.server.deploy.home import CoordinatorHome
from fedsmear.server.feasibility import SMALLEST_SUM
from fedsmear.server.folds import cross_validate, wants_all_folds
from fedsmear.server.planning import StudySpec, open_from_bundle, open_from_detector, open_study

GRACE_SECONDS = 8  # labs redial every few seconds, so a coordinator that just started has none yet


def start(
    home: CoordinatorHome,
    folder: RunFolder,
    settings: DeployedSettings,
    positive: int | None,
    bundle: Bundle | DetectorBundle | None,
) -> dict[str, Any]:
    """`settings.classes` is filled in, and `bundle` is what `start_from` names."""
    folder.check_free()
    if wants_all_folds(settings):
        return _cross_validate(home, folder, settings, positive)
    enrolled = list(link_status(home)["labs"])
    labs = tuple(sorted(set(settings.labs or enrolled)))
    if unknown := [lab for lab in labs if lab not in enrolled]:
        raise UserError(f"There is no lab {some(unknown)}. The labs are: {some(enrolled, 20)}.")
    if not labs:
        raise UserError("No lab has been added yet. Use `fedsmear coordinator add-lab CARD`.")
    if (settings.quorum or 1) > len(labs):
        raise UserError(f"quorum={settings.quorum}, but the study has {len(labs)} labs.")
    spec = StudySpec(labs, settings.classes, positive, {}, secure_sums=settings.privacy.secure_sums is not False)
    if isinstance(bundle, DetectorBundle):
        initial = open_from_detector(settings.study(), spec, bundle, settings.evaluate_only)
    elif bundle:
        initial = open_from_bundle(settings.study(), spec, bundle, settings.evaluate_only)
    else:
        initial = open_study(settings.study(), spec)
    if initial.plan.private:
        say(describe(initial.plan))
    say(f"Study {initial.plan.study}, with {', '.join(labs)}.")
    with folder.creating(settings.model_dump(mode="json", exclude={"out"}), coordinator=str(home.folder)) as draft:
        initial.keep(Checkpoint(draft))
    del initial
    with folder.resumable():
        return resume(folder)


def _cross_validate(
    home: CoordinatorHome, folder: RunFolder, settings: DeployedSettings, positive: int | None
) -> dict[str, Any]:
    return cross_validate(
        folder,
        settings,
        lambda fold: start(home, RunFolder(fold.out or default_out()), fold, positive, None),
        lambda run: resume(RunFolder(run)),
        coordinator=str(home.folder),
        positive=positive,
    )


def resume(folder: RunFolder) -> dict[str, Any]:
    if folder.facts()["finished"]:
        return read_results(folder.path)
    home = CoordinatorHome.open(Path(folder.facts()["coordinator"]))
    settings = compose.deployed_settings(f"config={folder.config}")
    if wants_all_folds(settings):
        return _cross_validate(home, folder, settings, folder.facts().get("positive"))
    Checkpoint(folder.path).verify()
    labs = Checkpoint(folder.path).plan().labs
    quorum = settings.quorum or min(len(labs), max(SMALLEST_SUM, len(labs) // 2 + 1))
    tolerance = FaultTolerance(quorum, settings.deadline, settings.patience)
    keys = {name: card.mask_key for name, card in home.cards().items() if name in labs}
    try:
        _check_connections(home, labs)
        with folder.locked(), SuperLinkGrid(home) as grid:
            study = json.dumps(
                {"run": str(folder.path), "nodes": grid.nodes, "mask_keys": keys, "tolerance": asdict(tolerance)}
            )
            app(grid, context_of(grid.run.run_id, COORDINATOR, study=study))
    except LinkDown as error:
        raise UserError(f"{error}\nThen go on with {folder.resume_command}.") from error
    except StudyFailed as failure:
        partial = Checkpoint(folder.path).folder / "model-so-far"
        if not salvage(Checkpoint(folder.path), partial):
            raise
        raise StudyFailed(
            f"{failure}\nResume once that is mended, or begin anew with start_from={partial}"
        ) from failure
    folder.finish()
    return read_results(folder.path)


def _check_connections(home: CoordinatorHome, labs: tuple[str, ...]) -> None:
    end = time.monotonic() + GRACE_SECONDS
    while True:
        status = {name: lab for name, lab in link_status(home)["labs"].items() if name in labs}
        if all(lab["connected"] for lab in status.values()) or time.monotonic() > end:
            break
        time.sleep(0.2)
    for name, lab in status.items():
        if lab["clock"]:
            say(f"{name}: {lab['clock']}. Its staff should set it by NTP.")
