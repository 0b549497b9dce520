"""`fedsmear compare`: each lab alone, federated and pooled, all scored on the same test patients."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from fedsmear.configs import compose
from fedsmear.configs.schema import Settings
from fedsmear.errors import UserError
from fedsmear.faults import MachineFault
from fedsmear.progress import say
from fedsmear.protocol.rules import check_feasible
from fedsmear.report.comparison import Arm, Marks, publish_comparison
from fedsmear.runfolder import RunFolder, default_out, repeatable
from fedsmear.simulation.dataset import FederatedDataset, index_dataset
from fedsmear.simulation.exact import mark_test_images
from fedsmear.simulation.run import cache_beside, check_outside_data, run_in

BASELINES = ("alone", "pooled", "without", "no_augmentation")
PERSONAL = ("fedbn", "head", "finetune")
# With one lab's data there is nothing to combine, select or compress.
PLAIN = ("strategy=fedavg", "selection.share=1", "selection.by=random", "personal=null", "compression=null")
ON_ITS_OWN = (*PLAIN, "shift.dropout=0", "shift.slow=0", "shift.poison_scale=1")  # with no round to miss or spoil


def compare(
    *overrides: str,
    strategies: Sequence[str] = (),
    seeds: Sequence[int] = (0, 1, 2),
    baselines: Sequence[str] = BASELINES,
) -> dict[str, Any]:
    """Each arm is an ordinary run in a subfolder, so a stopped comparison goes on where it was."""
    base = compose.settings(*overrides)
    if "compare" not in base.rules.commands or base.folds or base.private or base.train_at or base.pooled:
        raise UserError(
            "`compare` is for classifiers without DP, folds, train_at or pooled. Use `simulate --multirun`."
        )
    if set(baselines) - set(BASELINES) or not seeds:
        raise UserError(f"Give at least one seed, and baselines from {', '.join(BASELINES)}.")
    out, found = base.out or default_out(), index_dataset(base)
    if RunFolder(out).exists():
        raise UserError(f"{out} holds a run, which is never overwritten. Choose another out=.")
    check_outside_data(out, base, found)
    arms = _arms(found.spec.labs, list(dict.fromkeys(strategies or [base.strategy.name])), baselines)
    for arm, words in arms.items():
        for seed in seeds:
            settings = compose.settings(*words, f"seed={seed}", "out=null", base=base)
            check_feasible(settings, len(found.spec.labs), found.spec.secure_sums)
            _check_same(RunFolder(out / f"seed-{seed}" / arm.folder), settings)
    results: dict[Arm, list[Any]] = {arm: [] for arm in arms}
    marks: dict[Arm, list[Marks | None]] = {arm: [] for arm in arms}
    for seed in dict.fromkeys(seeds):
        seeded = base.model_copy(update={"seed": seed, "out": None})
        with repeatable(out), closing(cache_beside(out, base)) as cache:
            dataset = FederatedDataset(seeded, found, cache)
            for arm, words in arms.items():
                say(f"Seed {seed}: {arm.title}")
                folder, run = RunFolder(out / f"seed-{seed}" / arm.folder), None
                try:
                    own = dataset.under(compose.settings(*words, base=seeded))
                    run = run_in(own, folder)
                except UserError as error:
                    if arm.kind not in ("alone", "without") or isinstance(error, MachineFault):
                        raise
                    say(f"This baseline is left out. {error}")  # a small lab may be unable to train at all
                results[arm].append(run)
                marks[arm].append(mark_test_images(folder.path, own) if run else None)
    with repeatable(out):
        return publish_comparison(out, results, marks, list(dict.fromkeys(seeds)))


def _arms(labs: Sequence[str], strategies: list[str], baselines: Sequence[str]) -> dict[Arm, tuple[str, ...]]:
    """The first is the reference, which is also run without augmentation."""
    arms: dict[Arm, tuple[str, ...]] = {
        Arm("personal" if name in PERSONAL else "federated", name): (f"personal={name}",)
        if name in PERSONAL
        else (f"strategy={name}",)
        for name in strategies
    }
    reference = next(iter(arms.values()))
    if "pooled" in baselines:
        arms[Arm("pooled")] = (*ON_ITS_OWN, "pooled=true")
    if "no_augmentation" in baselines:
        arms[Arm("no_augmentation")] = (*reference, "augment.enabled=false")
    numbered = dict(enumerate(labs if len(labs) > 1 else (), 1))
    for number, lab in numbered.items() if "alone" in baselines else ():
        arms[Arm("alone", lab, number)] = (*ON_ITS_OWN, f"train_at=[{number}]")
    for number, lab in numbered.items() if "without" in baselines else ():
        arms[Arm("without", lab, number)] = (*PLAIN, f"train_at={[other for other in numbered if other != number]}")
    return arms


def _check_same(folder: RunFolder, settings: Settings) -> None:
    if folder.exists() and compose.settings(f"config={folder.config}") != settings:
        raise UserError(f"{folder.path} holds a run with other settings. Choose another out=.")
