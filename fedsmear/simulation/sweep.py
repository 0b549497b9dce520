"""Several simulations from one command or call. All their settings are checked before the first begins."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsmear.configs import compose
from fedsmear.configs.compose import Words
from fedsmear.errors import UserError, brief
from fedsmear.progress import say
from fedsmear.runfolder import RunFolder, default_out, repeatable

if TYPE_CHECKING:  # a command's mistakes are found before torch is loaded
    from fedsmear.report.result import Result
    from fedsmear.report.sweep import Sweep

DEFAULT_SEEDS = (0, 1, 2)
LONGEST_METHOD = 80  # characters of its name that a folder's takes


@dataclass(frozen=True)
class Trial:
    """One run of a sweep."""

    swept: dict[str, Any]  # what sets it apart, as summary.csv gives it
    folder: str
    words: Callable[[], AbstractContextManager[Sequence[Words]]]  # which lends its Python objects afresh

    def planned_out(self) -> Path:
        """The sweep's folder. Raises a UserError for wrong settings."""
        with self.words() as words:
            return compose.settings(*words).out or default_out()

    def check_earlier(self, out: Path) -> None:
        """Raises if its run in the sweep's folder `out`, or another seed's, came from other objects or settings."""
        from fedsmear.simulation.sameness import check_reusable

        if earlier := sorted(out.glob(re.sub(r"seed=\d+$", "seed=*", self.folder))):
            with self.words() as words:
                settings = compose.settings(*words).model_copy(update={"out": None})
                for place in earlier:
                    check_reusable(RunFolder(place), settings if place.name == self.folder else None)

    def run(self, out: Path) -> "Result":
        """Starts it in the folder `out`, or goes on with it."""
        from fedsmear.simulation.run import resume, start
        from fedsmear.simulation.sameness import check_reusable, one_of_several

        with self.words() as words, one_of_several():
            settings = compose.settings(*words).model_copy(update={"out": None})
            check_reusable(RunFolder(out), settings)
            return resume(out) if RunFolder(out).exists() else start(settings.model_copy(update={"out": out}))


def multirun(overrides: Sequence[str], show: Callable[["Result"], None]) -> "Sweep | None":
    """Runs every combination of the words' values, and shows each result. None if the summary had no place."""
    trials = [
        Trial(_values(swept), _folder_name(swept), partial(_alone, words))
        for swept, words in compose.sweep([f"out={default_out()}", *overrides])
    ]
    out = _planned_out(trials)
    from fedsmear.report.sweep import Sweep, check_own

    found = None
    try:
        check_own(out)
    except UserError as error:  # the runs lose nothing by it
        say(f"No summary is written. {error}")
    else:
        found = Sweep.planned(out, {trial.folder: trial.swept for trial in trials})
    for result in _run_all(trials, out, found):
        show(result)
    return found


def sweep(
    *overrides: Words,
    seeds: int | Iterable[int] | None = None,
    methods: Mapping[str, Any] | None = None,
    settings: Words | None = None,
    out: str | Path | None = None,
    **keywords: Any,
) -> "Sweep":
    """Runs each method with each seed, and returns the runs' scores, their means and their paired differences.

    With the same `out` again, it skips the finished runs and resumes a stopped one. Changed objects are refused.

    Args:
        *overrides: Settings, as `simulate` takes them. A word with several values, such as "labs=3,5", is swept too.
        seeds: The seeds, or how many. Without it, those in the settings, or else 0, 1 and 2.
        methods: For each method's name, what it changes: a word, a list of words, or a dict of settings and of
            `simulate`'s keywords. The first is the baseline.
        settings: More settings for all methods.
        out: The sweep's folder. Without it, `runs/DATE-TIME`.
        **keywords: `simulate`'s `model`, `data`, `strategy` and `hooks`, for each method that has none of its own,
            and settings by name.
    """
    from fedsmear.report.sweep import Sweep, check_own
    from fedsmear.simulation.objects import settings_apart

    named, keywords = settings_apart(keywords)
    if methods is not None and not (isinstance(methods, Mapping) and methods):
        raise UserError('Give methods as a dict, such as {"FedAvg": {}, "FedProx": "strategy=fedprox"}.')
    shared: list[Words] = [*overrides, named, settings or {}, {"out": out} if out else {}]
    grid, trials = compose.sweep(shared), []
    if seeds is None and "seed" in compose.changes_in(grid[0][1]):
        own_seeds: list[Any] = [None]
    elif "seed" in _values(grid[0][0]):
        raise UserError("The seeds are given twice. Drop seeds=, or the word seed=.")
    else:
        own_seeds = _seeds(DEFAULT_SEEDS if seeds is None else seeds)
    for swept, words in grid:
        # Seed by seed, so that a stopped sweep has pairs.
        for seed, (name, changes) in product(own_seeds, (methods or {"": {}}).items()):
            method, seeded = {"method": str(name)} if methods else {}, {} if seed is None else {"seed": seed}
            parts = [f"method={name[:LONGEST_METHOD]}" for name in method.values()] + swept
            folder = _folder_name(parts + [f"seed={seed}"] * bool(seeded))
            trials.append(Trial(method | _values(swept), folder, partial(_lent, words, keywords, changes, seeded)))
    if len(trials) > compose.MOST_RUNS:
        raise UserError(f"This sweep has more than {compose.MOST_RUNS:,} runs. Give fewer values.")
    if len({trial.folder.casefold() for trial in trials}) < len(trials):
        raise UserError("Two runs would share a folder. Let the methods' names differ in letters or digits.")
    check_own(folder_of_all := _planned_out(trials))
    for trial in trials:
        trial.check_earlier(folder_of_all)
    found = Sweep.planned(folder_of_all, {trial.folder: trial.swept for trial in trials})
    list(_run_all(trials, folder_of_all, found))
    return found


def _alone(words: Sequence[Words]) -> AbstractContextManager[Sequence[Words]]:
    """A command's words, with no object to lend."""
    return nullcontext(words)


def _seeds(seeds: Any) -> list[Any]:
    listed = range(min(seeds, compose.MOST_RUNS + 1)) if isinstance(seeds, int) else seeds
    if isinstance(listed, str) or not isinstance(listed, Iterable) or not (listed := list(dict.fromkeys(listed))):
        raise UserError(f"seeds= takes at least one whole number, such as [0, 1, 2], and not {brief(repr(seeds))}.")
    return listed


@contextmanager
def _lent(shared: Sequence[Words], keywords: dict[str, Any], changes: Any, seed: Words) -> Iterator[list[Words]]:
    """A method's words, with its objects lent. What the method sets wins over what all share."""
    from fedsmear.simulation.objects import LENDERS, given

    own, objects = list(changes) if isinstance(changes, list | tuple) else [changes or {}], {}
    if isinstance(changes, Mapping):
        objects = {key: value for key, value in changes.items() if key in LENDERS and not _is_section(key, value)}
        rest = {key: value for key, value in changes.items() if key not in objects}
        own = [rest.pop("settings", None) or {}, rest]
    if fixed := compose.changes_in(own).keys() & {"out", "seed"}:
        raise UserError(f"A method cannot set {min(fixed)}, which the sweep does for all.")
    with given(*shared, *own, **keywords | objects) as words:
        yield [*words, *own, seed]


def _is_section(key: str, value: object) -> bool:
    """Whether this is a section of the settings, such as {"data": {"root": ...}}, and not the keyword of its name."""
    if key == "hooks":  # the keyword takes names too
        return False
    return isinstance(value, Mapping) and compose.is_section(key)


def _planned_out(trials: Sequence[Trial]) -> Path:
    out, *_ = (trial.planned_out() for trial in trials)
    return out


def _run_all(trials: Sequence[Trial], out: Path, summary: "Sweep | None") -> Iterator["Result"]:
    for number, trial in enumerate(trials, 1):
        say(f"Run {number} of {len(trials)}: {trial.folder}")
        with repeatable(out):
            result = trial.run(out / trial.folder)
            if summary:
                summary.update()
        yield result


def _folder_name(swept: Sequence[str]) -> str:
    return re.sub(r"[^\w.=@+-]+", "_", "+".join(swept)) or "run"


def _values(swept: Sequence[str]) -> dict[str, Any]:
    """The swept words by their keys: numbers as numbers, and all else as it was typed."""
    values = {}
    for word in swept:
        ((key, value),) = compose.changes_in([word]).items()
        values[key] = value if isinstance(value, int | float | str) else word.partition("=")[2]
    return values
