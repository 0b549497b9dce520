"""Starting and resuming a study on real labs."""

import time
from pathlib import Path
from typing import Any

from fedsmear.configs import compose
from fedsmear.configs.description import Description
from fedsmear.configs.schema import DeployedSettings, StudySettings
from fedsmear.configs.task_rules import TASK_RULES
from fedsmear.configs.validation import validated
from fedsmear.errors import UserError, some
from fedsmear.models.bundle import Bundle, load_bundle
from fedsmear.models.compute import choose_device
from fedsmear.models.detector.bundle import DetectorBundle
from fedsmear.progress import say
from fedsmear.protocol.budget import trust
from fedsmear.protocol.forecast import declared_forecast
from fedsmear.protocol.guarantee import describe
from fedsmear.protocol.rules import SMALLEST_SUM
from fedsmear.report.publish import read_results
from fedsmear.runfolder import RunFolder, default_out
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.client_manager import FaultTolerance, StudyFailed
from fedsmear.server.deploy.progress import Tracker
from fedsmear.server.deploy.register import Register, Study
from fedsmear.server.deploy.tracking import tracked
from fedsmear.server.folds import cross_validate, wants_all_folds
from fedsmear.server.planning import InitialState, StudySpec, open_from_bundle, open_study, salvage
from fedsmear.server.study import coordinate
from fedsmear.spelling import fold
from fedsmear.transport.superlink.control import SuperLinkGrid
from fedsmear.transport.superlink.control_socket import LinkDown, link_status
from fedsmear.transport.superlink.home import CoordinatorHome, Unavailable

FIXED_BY_A_MODEL = (
    "backbones", "image.", "classes", "positive", "detect.model", "detect.depth", "detect.w", "detect.private_model",
)  # fmt: skip
GRACE_SECONDS = 8  # labs redial every few seconds, so a coordinator that just started has none yet
Earlier = Bundle | DetectorBundle | None


def _bundle_of(settings: DeployedSettings) -> Earlier:
    return load_bundle(settings.start_from, choose_device("cpu")) if settings.start_from else None


def composed(home: CoordinatorHome, *words: str) -> tuple[DeployedSettings, int | None, Earlier]:
    """What `key=value` words mean: settings with their classes, the positive class, and the model in `start_from`."""
    settings = compose.deployed_settings(*words)
    if bundle := _bundle_of(settings):
        if clash := [word for word in words if word.startswith(FIXED_BY_A_MODEL)]:
            raise UserError(f"{clash[0]} cannot be set: the model in start_from decides it.")
        rules = TASK_RULES[bundle.task]
        words = (*words, *rules.fixed_by(bundle))
        if rules is not settings.rules:
            if settings.rules is not StudySettings().rules:  # so the user has asked for another task
                raise UserError(
                    f"{settings.start_from} is a {rules.noun}, so a {settings.rules.noun} cannot start from it."
                )
            settings = compose.deployed_settings(*words, f"preset={rules.preset}")
        elif not bundle.image.in_density and not any(word.lstrip("+").startswith("preset=") for word in words):
            settings = compose.deployed_settings(
                *words, f"preset={rules.preset_for({'image.colour': bundle.image.colour})}"
            )
        else:
            settings = compose.deployed_settings(*words)
        classes, positive = bundle.classes, bundle.positive
    else:
        classes = settings.classes or home.settings().classes
        if len({fold(name) for name in classes}) < max(settings.rules.fewest_classes, len(classes)):
            raise UserError("A study needs each class named once, and a classifier needs at least two.")
        positive = settings.rules.positive(classes, settings.positive, setting="positive")
    return settings.model_copy(update={"classes": classes}), positive, bundle


def labs_for(home: CoordinatorHome, settings: DeployedSettings) -> tuple[str, ...]:
    """The labs that a study names, or else all."""
    enrolled = list(home.cards())
    labs = tuple(sorted(set(settings.labs or enrolled)))
    if unknown := [lab for lab in labs if lab not in enrolled]:
        raise UserError(f"There is no lab {some(unknown)}. The labs are: {some(enrolled, 20)}.")
    if not labs:
        raise UserError("No lab has been added yet. Use `fedsmear coordinator add-lab CARD`.")
    if (settings.quorum or 1) > len(labs):
        raise UserError(f"quorum={settings.quorum}, but the study has {len(labs)} labs.")
    return labs


def opening(home: CoordinatorHome, settings: DeployedSettings, positive: int | None, bundle: Earlier) -> InitialState:
    """A study's plan and starting weights, from what `composed` gives."""
    labs = labs_for(home, settings)
    settings.require_extras()
    secure_sums = settings.privacy.secure_sums is not False
    spec = StudySpec(
        labs, settings.classes, positive, {}, secure_sums, Description(**settings.given()), settings.group_by
    )
    if bundle:
        return open_from_bundle(settings.study(), spec, bundle, settings.evaluate_only)
    return open_study(settings.study(), spec)


def start(home: CoordinatorHome, *words: str) -> tuple[dict[str, Any], Path]:
    """Runs a study from `key=value` words, now. Returns what its metrics.json holds, and its folder."""
    settings, positive, bundle = composed(home, *words)
    (folder := RunFolder(settings.out or default_out())).check_free()
    link_status(home)  # so that nothing is downloaded in vain
    register, stored = Register(home), stored_settings(settings, labs_for(home, settings))
    study = register.add(stored, folder.path, positive=positive, state="running", in_queue=False)
    try:
        with tracked(register, study.id) as tracker:
            return _start(home, folder, settings, positive, bundle, tracker, key=study.key), folder.path
    finally:
        if not study.has_run and not register.get(study.id).in_queue:  # it could not begin, and leaves nothing
            register.forget(study.id)


def stored_settings(settings: DeployedSettings, labs: tuple[str, ...]) -> dict[str, Any]:
    """Settings as the register keeps them."""
    return settings.model_dump(mode="json", exclude={"out"}) | {"labs": list(labs)}


def resume(folder: RunFolder) -> dict[str, Any]:
    """Goes on with a stopped study, now, and returns what its metrics.json holds."""
    facts = folder.facts()
    register = Register(home := CoordinatorHome.open(Path(facts["coordinator"])))
    settings = compose.deployed_settings(f"config={folder.config}")
    stored = stored_settings(settings, settings.labs or tuple(home.cards()))
    study = register.add(stored, folder.path, str(facts.get("key", "")), state="stopped", in_queue=False)
    if facts.get("key") != study.key:  # an earlier release began it
        folder.note(key=study.key)
    with tracked(register, study.id) as tracker:
        register.change(study.id, run=folder.path)  # it may have been moved
        return _resume(home, folder, tracker)


def go_on(home: CoordinatorHome, study: Study, tracker: Tracker) -> None:
    """Begins a study of the queue, or resumes it."""
    if study.has_run:
        _resume(home, RunFolder(study.run), tracker)
    elif tracker.progress.study:  # begun anew, it would be approved and charged a second time
        raise UserError(f"Its folder is no longer at {study.run}. If it was moved, use `fedsmear resume` there.")
    else:
        settings = validated(DeployedSettings, study.settings)
        _start(home, RunFolder(study.run), settings, study.positive, _bundle_of(settings), tracker, key=study.key)


def _start(
    home: CoordinatorHome,
    folder: RunFolder,
    settings: DeployedSettings,
    positive: int | None,
    bundle: Earlier,
    tracker: Tracker,
    **facts: Any,
) -> dict[str, Any]:
    folder.check_free()
    if wants_all_folds(settings):
        return _cross_validate(home, folder, settings, positive, tracker, **facts)
    initial = opening(home, settings, positive, bundle)
    if initial.plan.private:
        say(f"{describe(initial.plan)}\n{declared_forecast(initial.plan)}".rstrip())
    say(f"Study {initial.plan.study}, with {', '.join(initial.plan.labs)}.")
    config = settings.model_dump(mode="json", exclude={"out"})
    with folder.creating(config, coordinator=str(home.folder), **facts) as draft:
        initial.keep(Checkpoint(draft))
    del initial
    with folder.resumable():
        return _resume(home, folder, tracker)


def _cross_validate(
    home: CoordinatorHome,
    folder: RunFolder,
    settings: DeployedSettings,
    positive: int | None,
    tracker: Tracker,
    **facts: Any,
) -> dict[str, Any]:
    return cross_validate(
        folder,
        settings,
        lambda own: _start(home, RunFolder(own.out or default_out()), own, positive, None, tracker),
        lambda run: _resume(home, RunFolder(run), tracker),
        coordinator=str(home.folder),
        positive=positive,
        **facts,
    )


def _resume(home: CoordinatorHome, folder: RunFolder, tracker: Tracker) -> dict[str, Any]:
    if folder.facts()["finished"]:
        return read_results(folder.path)
    settings = compose.deployed_settings(f"config={folder.config}")
    if wants_all_folds(settings):
        return _cross_validate(home, folder, settings, folder.facts().get("positive"), tracker)
    Checkpoint(folder.path).verify()
    plan = Checkpoint(folder.path).plan()
    labs, majority = plan.labs, min(len(plan.labs), max(SMALLEST_SUM, len(plan.labs) // 2 + 1))
    quorum = settings.quorum or (trust(plan).labs if plan.settings.privacy.shared else majority)
    tolerance = FaultTolerance(quorum, settings.deadline, settings.patience)
    try:
        _check_connections(home, labs)
        with folder.locked(), SuperLinkGrid(home, labs) as grid:
            tracker.begin(plan.study, labs, settings.fold)
            coordinate(grid, folder.path, tolerance, observer=tracker)
    except LinkDown as error:
        raise Unavailable(f"{error}\nThen go on with {folder.resume_command}.") from error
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
