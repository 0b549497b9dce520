"""Starting, resuming and re-fusing a simulated study."""

import os
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedsmear.client.admission import BoundsAtStake, admit
from fedsmear.configs import compose
from fedsmear.configs.compose import Words
from fedsmear.configs.recipes import RecipeChoice
from fedsmear.configs.schema import Settings
from fedsmear.data.cache import PixelCache
from fedsmear.errors import Refusal, UserError, brief
from fedsmear.hooks.metrics import scores_of
from fedsmear.models.bundle import Bundle
from fedsmear.models.compute import choose_device
from fedsmear.privacy.selftest import FailedSelfTest
from fedsmear.progress import say
from fedsmear.protocol.forecast import declared_forecast, forecast
from fedsmear.protocol.guarantee import describe
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.task import RECIPE_STAGE
from fedsmear.report.metrics import OWN_METRICS
from fedsmear.report.publish import publish, read_results
from fedsmear.report.result import Result
from fedsmear.runfolder import RunFolder, default_out
from fedsmear.sealed import damaged
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.folds import cross_validate, wants_all_folds
from fedsmear.server.planning import InitialState, open_study
from fedsmear.server.study import coordinate
from fedsmear.simulation.dataset import DatasetIndex, FederatedDataset, index_dataset
from fedsmear.simulation.exact import exact_scores
from fedsmear.simulation.labs import gates_for, lab_faults, note_on_masks, shared_records
from fedsmear.simulation.objects import check_objects, given, given_again, settings_apart
from fedsmear.simulation.predictions import PredictionWriter
from fedsmear.simulation.sameness import check_resumable, note_mended, object_facts, one_of_several
from fedsmear.splits import NO_SPLIT, TRAIN, VALIDATION
from fedsmear.tasks.classification.coordinator.planning import ClassificationPlanner
from fedsmear.transport.embedded import EmbeddedGrid
from fedsmear.transport.grid import BaseGrid

MAY_CHANGE_IN_FUSE = {"fusion", "validation", "device", "mlflow", "out"}


def simulate(
    *overrides: Words,
    settings: Words | None = None,
    model: Any = None,
    data: Any = None,
    strategy: Any = None,
    hooks: Any = None,
    **more: Any,
) -> Result:
    """Runs a study on simulated labs, and returns what its metrics.json holds, with tables.

    Args:
        *overrides: Settings, as words such as "labs=3" or as dicts. Of two that set one key, the later counts.
        settings: More of them, as a nested or a dotted dict.
        model: An `nn.Module`, a class or a function that makes one, or a list or a dict of them. A function may
            take the number of classes.
        data: A `Data`, a torch `Dataset` of `(image, label)`, or a pair of images and labels.
        strategy: An instance of a subclass of `fedsmear.strategies.FedAvg`. Labs and the coordinator get copies.
        hooks: A `Hooks`.
        **more: Settings by name, such as `out="run"`, `seed=1` or `train={"rounds": 5}`.
    """
    named, rest = settings_apart(more)
    objects = {"model": model, "data": data, "strategy": strategy, "hooks": hooks} | rest
    with given(*overrides, named, settings=settings, **objects) as words:
        return start(compose.settings(*words))


def start(settings: Settings) -> Result:
    """Runs a study from settings that are already composed."""
    if wants_all_folds(settings):
        folder = RunFolder(settings.out or default_out())
        folder.check_free()
        check_outside_data(folder.path, settings, index_dataset(settings))
        return _cross_validate(folder, settings)
    return _start(settings, lambda found: open_study(settings.study(), found.spec))


def _cross_validate(folder: RunFolder, settings: Settings) -> Result:
    afresh = one_of_several()
    return Result(cross_validate(folder, settings, afresh(start), afresh(resume), **object_facts()), folder.path)


def resume(run: str | Path, **objects: Any) -> Result:
    """Goes on with a stopped run from its last round. A finished run is left as it is.

    Args:
        run: The run's folder.
        **objects: The `model`, `data`, `strategy` and `hooks` that it began with.
    """
    folder = RunFolder(Path(run).resolve())
    if "coordinator" in folder.facts() and objects:
        raise UserError("Python objects are for simulations. A real lab runs only what it has installed.")
    with given_again(folder, **objects):
        check_resumable(folder, ["model"])  # its starting weights are in the checkpoint
        return _resume(folder)


def _resume(folder: RunFolder) -> Result:
    if folder.facts()["finished"]:
        return _result(folder)
    if "coordinator" in folder.facts():
        from fedsmear.server.deploy.run import resume as resume_on_real_labs

        with folder.resumable():
            return Result(resume_on_real_labs(folder), folder.path)
    settings = compose.settings(f"config={folder.config}")
    note_mended(folder)
    if wants_all_folds(settings):
        check_resumable(folder, ["weights"])  # the folds that are left start from them
        return _cross_validate(folder, settings)
    with folder.locked(), closing(PixelCache(settings.image.size, folder.path)) as cache:
        _check_stored(folder, settings)
        dataset = FederatedDataset(settings, index_dataset(settings), cache)
        check_same_data(folder, dataset)
        return _run(folder, dataset)


def _check_stored(folder: RunFolder, settings: Settings) -> None:
    """The plan decides all but how images are read, which config.yaml must still say alike."""
    (checkpoint := Checkpoint(folder.path)).verify()
    check_objects(checkpoint.plan())
    if checkpoint.plan().settings.image not in [
        settings.image,
        *(settings.under(each).image for each in settings.recipes),
    ]:
        raise damaged(folder.config, "no longer as the run began")


def fuse(run: str | Path, *overrides: Words, settings: Words | None = None, **objects: Any) -> Result:
    """Repeats validation and test with other fusion settings, as a new run, without retraining.

    Args:
        run: A finished run's folder.
        *overrides: `fusion.*`, `validation`, `device` and `out`, as words or dicts.
        settings: More of them.
        **objects: The `model`, `data`, `strategy` and `hooks` that the run was given.
    """
    earlier = RunFolder(Path(run).resolve())
    if "coordinator" in earlier.facts():
        raise UserError("`fuse` works on simulations. On real labs, start a study with start_from=RUN/model.")
    with given_again(earlier, **objects):
        return _fuse(earlier, *overrides, settings or {})


def _fuse(earlier: RunFolder, *overrides: Words) -> Result:
    if not earlier.facts()["finished"]:
        raise UserError(f"{earlier.path} is not finished. Run {earlier.resume_command} first.")
    before = compose.settings(f"config={earlier.config}", "out=null")
    if wants_all_folds(before):
        raise UserError(f"A cross-validation has no one model. Name a fold, such as {earlier.path / 'fold-1'}.")
    if before.personal:
        raise UserError("The labs' personal layers are gone, so this run cannot be fused again. Start a new study.")
    if "fuse" not in before.rules.commands:
        raise UserError("`fuse` is for classifiers. A detector's report already compares its ensembles.")
    if before.private:
        raise UserError("A private run cannot be fused again: its budget is spent. Start a new study.")
    settings = compose.settings(*overrides, base=before)
    if changed := [
        name for name, value in settings if value != getattr(before, name) and name not in MAY_CHANGE_IN_FUSE
    ]:
        raise UserError(f"Changing {changed[0]} needs a new run. `fuse` takes fusion.*, validation, device and out.")
    model, results = Bundle.load(earlier.path / "model", choose_device("cpu")).model, read_results(earlier.path)

    def reopen(found: DatasetIndex) -> InitialState:
        chosen = settings.following(RecipeChoice.of(results.get(RECIPE_STAGE))).study()
        initial = ClassificationPlanner().open(chosen, found.spec, [each.network for each in model.backbones])
        return replace(
            initial,
            notes=initial.notes | {"fused_again": True},
            done={stage: results.get(stage, {}) for stage in ("balance", "training", "heads")}
            | {name: results[name] for name in results.keys() & {RECIPE_STAGE}},
            heads=model.heads,
        )

    return _start(settings, reopen, earlier)


def _start(
    settings: Settings, open_with: Callable[[DatasetIndex], InitialState], same_data_as: RunFolder | None = None
) -> Result:
    """Nothing is written until the data, the weights and the partition have all proved usable."""
    folder = RunFolder(settings.out or default_out())
    folder.check_free()
    settings.require_extras()
    found = index_dataset(settings)
    for written in filter(None, (folder.path, settings.lab.stores)):
        check_outside_data(written, settings, found)
    initial = open_with(found)
    if initial.plan.private:
        say(describe(initial.plan))
    if note := note_on_masks(initial.plan):
        say(note)
    with closing(cache_beside(folder.path, settings)) as cache:
        dataset = FederatedDataset(settings, found, cache)
        if initial.plan.private and (told := _forecast(initial.plan, dataset)):
            say(told)
        if same_data_as:
            check_same_data(same_data_as, dataset)
        with folder.resumable():
            _create(folder, dataset, initial)
            del initial
            with folder.locked():
                return _run(folder, dataset)


def _forecast(plan: Plan, dataset: FederatedDataset) -> str:
    """At the declared size or else, for the terminal alone, at the true one, which the user holds anyway."""
    privacy, data, images = plan.settings.privacy, dataset.settings.data, dataset.images
    if privacy.declared_units:
        return declared_forecast(plan, 1 - data.validation_share - data.test_share)
    owners = images.owners if privacy.unit == "patient" else images.rows
    units, training = (len(set(own.tolist())) for own in (owners, owners[dataset.allocation.splits == TRAIN]))
    told = forecast(plan, units, training)
    return (
        told and f"Forecast for these {units:,} {privacy.unit}s. It uses their true number, and is not stored.\n{told}"
    )


def cache_beside(out: Path, settings: Settings) -> PixelCache:
    """A cache for decoded images, on the disk that the run's folder will be on."""
    return PixelCache(settings.image.size, next(place for place in (out, *out.parents) if place.exists()))


def run_in(dataset: FederatedDataset, folder: RunFolder) -> Result:
    """Starts, resumes or just reads a run on data that is already loaded."""
    dataset.settings.require_extras()
    if folder.exists():
        check_same_data(folder, dataset)
        if folder.facts()["finished"]:
            return _result(folder)
        _check_stored(folder, dataset.settings)
        note_mended(folder)
    else:
        _create(folder, dataset, open_study(dataset.settings.study(), dataset.spec))
    with folder.locked():
        return _run(folder, dataset)


def _create(folder: RunFolder, dataset: FederatedDataset, initial: InitialState) -> None:
    _check_budgets(dataset, initial.plan)
    allocation, config = dataset.allocation, dataset.settings.model_dump(mode="json", exclude={"out"})
    if dataset.settings.train_at and not all((allocation.splits == split).any() for split in (TRAIN, VALIDATION)):
        raise UserError("The labs in train_at have no training or no validation images. Add another.")
    facts = {"data": dataset.inventory.fingerprint(), "splits": allocation.fingerprint()} | object_facts()
    with folder.creating(config, **facts) as draft:
        allocation.write(draft, dataset.inventory)
        if stores := dataset.settings.lab.stores:
            splits = zip(dataset.images.owners.tolist(), allocation.splits.tolist(), strict=True)
            shared_records(stores)[1].keep_splits({owner: split for owner, split in splits if split != NO_SPLIT})
        replace(initial, notes=dataset.notes() | initial.notes).keep(Checkpoint(draft))


def _check_budgets(dataset: FederatedDataset, plan: Plan) -> None:
    """The labs will check for themselves. Asking first means that a refusal leaves no run folder behind."""
    rules = dataset.settings.lab
    if not (plan.private or rules.stores or rules.min_images or rules.min_patients):
        return
    with tempfile.TemporaryDirectory() as empty:
        for lab in dataset.labs(rules.stores or Path(empty)):
            try:
                admit(lab, plan)
            except Refusal as refusal:
                mend = "Ask for less, or leave such patients out with privacy.skip_spent=true."
                if isinstance(refusal, FailedSelfTest):
                    cause = f"{brief(refusal.__cause__)} " if refusal.__cause__ else ""
                    mend = f"{cause}Nothing was charged. Use another model, or freeze the layers at fault."
                elif isinstance(refusal, BoundsAtStake):
                    mend = "Add privacy.epsilon, or consent with lab.give_up_bounds=true."
                elif not plan.private:
                    mend = "The floor is lab.min_images and lab.min_patients."
                raise UserError(f"{lab.name} refuses: {refusal}.\n{mend}") from refusal


def _grid(dataset: FederatedDataset, stores: Path) -> BaseGrid:
    if dataset.settings.runtime == "ray":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # read at import; without it Ray probes a public address
        from fedsmear.simulation.ray import ray_grid

        return ray_grid(dataset, stores)
    labs = dataset.labs(stores)
    return EmbeddedGrid(gates_for(labs, dataset.settings), side_by_side=labs[0].device.type == "cpu")


def _run(folder: RunFolder, dataset: FederatedDataset) -> Result:
    stores, checkpoint = dataset.settings.lab.stores or folder.path / "labs", Checkpoint(folder.path)
    if checkpoint.plan().alternatives:  # the chosen recipe may want its images read anew
        with EmbeddedGrid(gates_for(dataset.labs(stores), dataset.settings)) as grid, lab_faults():
            coordinate(grid, folder.path, until=RECIPE_STAGE)
    settings = dataset.settings.following(
        RecipeChoice.of(checkpoint.stage(RECIPE_STAGE, dict) if dataset.settings.recipes else None)
    )
    dataset = dataset.under(settings)
    with _grid(dataset, stores) as grid, lab_faults():
        coordinate(grid, folder.path, observer=PredictionWriter(dataset, stores, checkpoint))
    if settings.private and settings.lab.exact_scores:
        publish(folder.path, read_results(folder.path) | {"exact": exact_scores(folder.path, dataset)})
    if (hooks := checkpoint.plan().settings.hooks).metrics:
        found = _result(folder)
        publish(
            folder.path, found | {OWN_METRICS: scores_of(hooks, found.predictions, found["classes"], found["positive"])}
        )
    folder.finish()
    return _result(folder)


def _result(folder: RunFolder) -> Result:
    return Result(read_results(folder.path), folder.path)


def check_same_data(folder: RunFolder, dataset: FederatedDataset) -> None:
    """Raises unless the images, labels and splits are those that the run began with."""
    data, splits = (str(folder.facts().get(name)) for name in ("data", "splits"))
    if not dataset.inventory.has_fingerprint(data) or splits != dataset.allocation.fingerprint():
        raise UserError(
            f"The images, labels or splits have changed since {folder.path} began. Restore them, or start a new run."
        )


def check_outside_data(out: Path, settings: Settings, found: DatasetIndex) -> None:
    """Raises if `out` lies among the images. With a manifest, only the images' own folders count."""
    if settings.data.arrays:
        return
    by_manifest = settings.data.manifest or not (settings.data.root and settings.data.root.is_dir())
    folders = {record.path.parent for record in found.listing.records} if by_manifest else {found.listing.root}
    if inside := [folder for folder in folders if out.is_relative_to(folder.resolve())]:
        raise UserError(f"{out} lies in the image folder {inside[0]}, which is never written to. Choose another place.")
