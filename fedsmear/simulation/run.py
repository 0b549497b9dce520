"""Starting, resuming and re-fusing a simulated study."""

import os
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedsmear.client.lab import BoundsAtStake
from fedsmear.configs import compose
from fedsmear.configs.schema import Settings
from fedsmear.data.cache import PixelCache
from fedsmear.errors import Refusal, UserError
from fedsmear.models.bundle import Bundle
from fedsmear.models.compute import choose_device
from fedsmear.progress import say
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.promise import describe
from fedsmear.report.publish import publish, read_results
from fedsmear.runfolder import RunFolder, default_out
from fedsmear.sealed import damaged
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.folds import cross_validate, wants_all_folds
from fedsmear.server.planning import Opening, open_study
from fedsmear.simulation.allocation import TRAIN, UNUSED, VALIDATION
from fedsmear.simulation.candid import gates_for, lab_faults
from fedsmear.simulation.embedded import EmbeddedGrid
from fedsmear.simulation.exact import exact_scores
from fedsmear.simulation.labs import shared_records
from fedsmear.simulation.world import Survey, World, survey

MAY_CHANGE_IN_FUSE = {"fusion", "validation", "device", "out"}


def simulate(*overrides: str) -> dict[str, Any]:
    """Runs a study on simulated labs, and returns what its metrics.json holds."""
    return start(compose.settings(*overrides))


def start(settings: Settings) -> dict[str, Any]:
    if wants_all_folds(settings):
        folder = RunFolder(settings.out or default_out())
        folder.check_free()
        check_outside_data(folder.path, settings, survey(settings))
        return cross_validate(folder, settings, start, resume)
    return _start(settings, lambda found: open_study(settings.study(), found.outline))


def resume(run: str | Path) -> dict[str, Any]:
    """Goes on with a stopped run from its last round. A finished run is left as it is."""
    folder = RunFolder(Path(run).resolve())
    if folder.facts()["finished"]:
        return read_results(folder.path)
    if "coordinator" in folder.facts():
        from fedsmear.server.deploy.run import resume as resume_on_real_labs

        with folder.resumable():
            return resume_on_real_labs(folder)
    settings = compose.settings(f"config={folder.config}")
    if wants_all_folds(settings):
        return cross_validate(folder, settings, start, resume)
    with folder.locked(), closing(PixelCache(settings.image.size, folder.path)) as cache:
        _check_stored(folder, settings)
        world = World(settings, survey(settings), cache)
        check_same_data(folder, world)
        return _run(folder, world)


def _check_stored(folder: RunFolder, settings: Settings) -> None:
    """The plan decides all but how images are read, which config.yaml must still say alike."""
    (checkpoint := Checkpoint(folder.path)).verify()
    if settings.image != checkpoint.plan().settings.image:
        raise damaged(folder.config, "no longer as the run began")


def fuse(run: str | Path, *overrides: str) -> dict[str, Any]:
    """Repeats validation and test with other fusion settings, as a new run, without retraining."""
    earlier = RunFolder(Path(run).resolve())
    if "coordinator" in earlier.facts():
        raise UserError("`fuse` works on simulations. On real labs, start a study with start_from=RUN/model.")
    if not earlier.facts()["finished"]:
        raise UserError(f"{earlier.path} is not finished. Run {earlier.resume_command} first.")
    before = compose.settings(f"config={earlier.config}", "out=null")
    if wants_all_folds(before):
        raise UserError(f"A cross-validation has no one model. Name a fold, such as {earlier.path / 'fold-1'}.")
    if before.personal:
        raise UserError("The labs' personal layers are gone, so this run cannot be fused again. Start a new study.")
    if before.detects:
        raise UserError("`fuse` is for classifiers. A detector's report already compares its ensembles.")
    if before.privacy.epsilon is not None:
        raise UserError("A private run cannot be fused again: its budget is spent. Start a new study.")
    settings = compose.settings(*overrides, base=before)
    if changed := [
        name for name, value in settings if value != getattr(before, name) and name not in MAY_CHANGE_IN_FUSE
    ]:
        raise UserError(f"Changing {changed[0]} needs a new run. `fuse` takes fusion.*, validation, device and out.")
    model, results = Bundle.load(earlier.path / "model", choose_device("cpu")).model, read_results(earlier.path)

    def reopen(found: Survey) -> Opening:
        opening = open_study(settings.study(), found.outline, [backbone.network for backbone in model.backbones])
        return replace(
            opening,
            notes=opening.notes | {"fused_again": True},
            done={stage: results.get(stage, {}) for stage in ("balance", "training", "heads")},
            heads=model.heads,
        )

    return _start(settings, reopen, earlier)


def _start(
    settings: Settings, open_with: Callable[[Survey], Opening], same_data_as: RunFolder | None = None
) -> dict[str, Any]:
    """Nothing is written until the data, the weights and the partition have all proved usable."""
    folder = RunFolder(settings.out or default_out())
    folder.check_free()
    found = survey(settings)
    for written in filter(None, (folder.path, settings.lab.stores)):
        check_outside_data(written, settings, found)
    opening = open_with(found)
    if opening.plan.private:
        say(describe(opening.plan))
    with closing(cache_beside(folder.path, settings)) as cache:
        world = World(settings, found, cache)
        if same_data_as:
            check_same_data(same_data_as, world)
        with folder.resumable():
            _create(folder, world, opening)
            del opening
            with folder.locked():
                return _run(folder, world)


def cache_beside(out: Path, settings: Settings) -> PixelCache:
    return PixelCache(settings.image.size, next(place for place in (out, *out.parents) if place.exists()))


def run_in(world: World, folder: RunFolder) -> dict[str, Any]:
    """Starts, resumes or just reads a run on data that is already loaded."""
    if folder.exists():
        check_same_data(folder, world)
        if folder.facts()["finished"]:
            return read_results(folder.path)
        Checkpoint(folder.path).verify()
    else:
        _create(folder, world, open_study(world.settings.study(), world.outline))
    with folder.locked():
        return _run(folder, world)


def _create(folder: RunFolder, world: World, opening: Opening) -> None:
    _check_budgets(world, opening.plan)
    allocation, config = world.allocation, world.settings.model_dump(mode="json", exclude={"out"})
    if world.settings.train_at and not all((allocation.splits == split).any() for split in (TRAIN, VALIDATION)):
        raise UserError("The labs in train_at have no training or no validation images. Add another.")
    with folder.creating(config, data=world.inventory.fingerprint(), splits=allocation.fingerprint()) as draft:
        allocation.write(draft, world.inventory)
        if stores := world.settings.lab.stores:
            splits = zip(world.images.owners.tolist(), allocation.splits.tolist(), strict=True)
            shared_records(stores)[1].keep_splits({owner: split for owner, split in splits if split != UNUSED})
        replace(opening, notes=world.notes() | opening.notes).keep(Checkpoint(draft))


def _check_budgets(world: World, plan: Plan) -> None:
    """The labs will check for themselves. Asking first means that a refusal leaves no run folder behind."""
    rules = world.settings.lab
    if not (plan.private or rules.stores or rules.min_images or rules.min_patients):
        return
    with tempfile.TemporaryDirectory() as empty:
        for lab in world.labs(rules.stores or Path(empty)):
            try:
                lab.take_up(plan)
            except Refusal as refusal:
                mend = "Ask for less, or leave such patients out with privacy.skip_spent=true."
                if isinstance(refusal, BoundsAtStake):
                    mend = "Add privacy.epsilon, or consent with lab.give_up_bounds=true."
                elif not plan.private:
                    mend = "The floor is lab.min_images and lab.min_patients."
                raise UserError(f"{lab.name} refuses: {refusal}.\n{mend}") from refusal


def _grid(world: World, stores: Path) -> EmbeddedGrid:
    if world.settings.runtime == "ray":
        if not world.settings.ray.address:  # read at import; without it Ray probes a public address
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        from fedsmear.simulation.ray import RayGrid

        return RayGrid(world, stores)
    labs = world.labs(stores)
    return EmbeddedGrid(gates_for(labs, world.settings), side_by_side=labs[0].device.type == "cpu")


def _run(folder: RunFolder, world: World) -> dict[str, Any]:
    settings = world.settings
    stores = settings.lab.stores or folder.path / "labs"
    with _grid(world, stores) as grid, lab_faults():
        grid.run_study(folder.path)
    if settings.privacy.epsilon is not None and settings.lab.exact_scores:
        publish(folder.path, read_results(folder.path) | {"exact": exact_scores(folder.path / "model", world)})
    folder.finish()
    return read_results(folder.path)


def check_same_data(folder: RunFolder, world: World) -> None:
    data, splits = (str(folder.facts().get(name)) for name in ("data", "splits"))
    if not world.inventory.has_fingerprint(data) or splits != world.allocation.fingerprint():
        raise UserError(
            f"The images, labels or splits have changed since {folder.path} began. Restore them, or start a new run."
        )


def check_outside_data(out: Path, settings: Settings, found: Survey) -> None:
    """A manifest may lie in a working folder, so there only the images' own folders count."""
    by_manifest = settings.data.manifest or not (settings.data.root and settings.data.root.is_dir())
    folders = {record.path.parent for record in found.listing.records} if by_manifest else {found.listing.root}
    if inside := [folder for folder in folders if out.is_relative_to(folder.resolve())]:
        raise UserError(f"{out} lies in the image folder {inside[0]}, which is never written to. Choose another place.")
