"""A sweep's summary.csv, tables and page, from the finished runs in its folder."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING, Any

from fedsmear.documents import parse_yaml
from fedsmear.errors import UserError
from fedsmear.faults import Damaged
from fedsmear.files import read_versioned, write_json
from fedsmear.report import over_seeds
from fedsmear.report.charts import svg
from fedsmear.report.exports import CHARTS, TABLES, export
from fedsmear.report.page import write_page
from fedsmear.report.predictions import PERSONAL_PREDICTIONS, PREDICTIONS, has_predictions, read_predictions
from fedsmear.report.result import Result, results
from fedsmear.report.table import Table
from fedsmear.report.task_report import report_for
from fedsmear.runfolder import RunFolder

if TYPE_CHECKING:
    from matplotlib.axes import Axes


FORMAT = 1
INDEX, SUMMARY, PAGE = "sweep.json", "summary.csv", "report.html"
NOISED = "noised counts"
ONE_CLASS = "At least one run's model gave every test image the same class. Train longer before comparing methods."
MOST_DRAWN = 12  # methods
Swept = dict[str, Any]  # the settings that set a run apart, and its `method`


@dataclass(frozen=True)
class _Run:
    """What a sweep keeps of a finished run."""

    config: dict[str, Any]  # by dotted key
    scores: dict[str, float | None]
    source: str
    main: tuple[str, ...]
    private: bool
    cautions: list[str]

    @classmethod
    def read(cls, folder: Path) -> "_Run":
        result, config = results(folder), RunFolder(folder).config
        first = (result.folds or [result])[0]
        report, scores, source = report_for(first), None, NOISED if result.noised else "metrics.json"
        if has_predictions(folder / PREDICTIONS):
            scores = report.scores_of(result.predictions, first)
        learnt_nothing = bool(scores and len(set(result.predictions["predicted"])) == 1)
        main = report.main
        if scores and has_predictions(file := folder / PERSONAL_PREDICTIONS):
            personal = report.scores_of(read_predictions(file), first) or {}
            scores |= {f"personal_{name}": personal[name] for name in main}
            main += (f"personal_{main[0]}",)
        settings, usual = dict(_dotted(parse_yaml(config.read_bytes(), config))), scores or result.headline
        taken = {*usual, *settings, "run", "method", "seeds", "scores_from"}
        own = {"own_" * (name in taken) + name: value for name, value in result.own_metrics.items()}
        return cls(
            settings,
            usual | own,
            PREDICTIONS if scores else source,
            (*main, *own),
            result["privacy"]["differential_privacy"],
            [ONE_CLASS] * learnt_nothing + report.cautions(result),
        )


class Sweep:
    """The finished runs in a sweep's folder, as tables. Runs that differ only in their seed are one method.

    Args:
        folder: The folder of a `sweep` or a `--multirun`.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).resolve()
        self._planned, self._runs = _read_index(self.folder), dict[str, _Run]()
        self._gather()
        if not self._runs:
            raise UserError(f"{self.folder} holds no finished run of a sweep.")

    @classmethod
    def planned(cls, folder: Path, runs: dict[str, Swept]) -> "Sweep":
        """A sweep that is about to have these runs, by their folders' names. `update` follows each.

        :meta private:
        """
        sweep = cls.__new__(cls)
        sweep.folder, sweep._planned, sweep._runs = folder, runs, {}
        return sweep

    def update(self) -> list[Path]:
        """Takes in the runs that have finished meanwhile, and writes the sweep's files again.

        :meta private:
        """
        earlier = {name: own for name, own in _read_index(self.folder).items() if (self.folder / name).is_dir()}
        self._planned |= {name: own for name, own in earlier.items() if name not in self._planned}
        self._gather()
        write_json(self.folder / INDEX, {"format": FORMAT, "runs": self._planned})
        return self.write(self.folder)

    def _gather(self) -> None:
        for marker in sorted(self.folder.glob("[!.]*/run.json")):
            if marker.parent.name not in self._runs and RunFolder(marker.parent).facts()["finished"]:
                self._runs[marker.parent.name] = _Run.read(marker.parent)

    def _groups(self) -> list[tuple[Swept, list[str]]]:
        """Each method's settings and runs. Runs of several commands may differ in more than what was swept."""
        alike = defaultdict[str, list[str]](list)
        for name in {**self._planned, **self._runs}:
            alike[json.dumps(_without_seed(self._planned.get(name, {})))] += [name] * (name in self._runs)
        groups = defaultdict[str, list[str]](list)
        for swept, names in alike.items():
            configs = [_without_seed(self._runs[name].config) for name in names]
            for name, config in zip(names, configs, strict=True):
                apart = {key: own for key, own in config.items() if any(each.get(key, own) != own for each in configs)}
                groups[json.dumps(json.loads(swept) | apart)].append(name)
        return [(json.loads(swept), sorted(names, key=self._seed)) for swept, names in groups.items()]

    def _seed(self, name: str) -> int:
        return int(self._runs[name].config["seed"])

    def _methods(self) -> over_seeds.Methods:
        """A seed that was run twice with the same settings counts once."""
        methods = defaultdict[str, dict[int, over_seeds.Row]](dict)
        for swept, names in self._groups():
            title = ", ".join(value if key == "method" else f"{key}={value}" for key, value in swept.items())
            title += " (noised)" * (self._runs[names[0]].source == NOISED and len(self._sources()) > 1)
            methods[title or "all runs"] |= {self._seed(name): self._runs[name].scores for name in names}
        return methods

    def _sources(self) -> set[str]:
        return {run.source for run in self._runs.values()}

    def _scores(self, main: bool = False) -> list[str]:
        runs = self._runs.values()
        return list(dict.fromkeys(name for run in runs for name in (run.main if main else run.scores)))

    def _caption(self, text: str) -> str:
        exact = any(run.private and run.source != NOISED for run in self._runs.values())
        text += " Private runs' scores are exact, and outside the guarantee." * exact
        return text + " The scores are noised." * (self._sources() == {NOISED})

    @property
    def results(self) -> list[Result]:
        """Each finished run, in the order of `summary`."""
        return [results(self.folder / name) for _, names in self._groups() for name in names]

    @property
    def summary(self) -> Table:
        """The rows of summary.csv: each run's folder, swept settings, seed and test scores."""
        groups = self._groups()
        rows = (
            run.config | swept | run.scores | {"run": name, "scores_from": run.source}
            for swept, names in groups
            for name, run in zip(names, map(self._runs.__getitem__, names), strict=True)
        )
        keys = dict.fromkeys(key for swept, _ in groups for key in swept)
        return Table(["run", *keys, "seed", *self._scores(), "scores_from"], rows)

    @property
    def means(self) -> Table:
        """A row for each method, with its main scores' means. Each is a float, shown with ± half its 95% interval."""
        caption = self._caption("Test scores: the mean over seeds ± half its 95% t interval.")
        return over_seeds.means(self._methods(), self._scores(main=True), caption)

    @property
    def intervals(self) -> Table:
        """A row for each method and score: the mean over seeds, the standard deviation, and the 95% t interval."""
        caption = self._caption("Test scores over seeds, with 95% t intervals of their means.")
        return over_seeds.intervals(self._methods(), self._scores(), caption)

    @property
    def paired(self) -> Table:
        """Each method less each earlier one, seed by seed: the mean, its 95% interval and a paired t-test's p."""
        caption = self._caption("Differences paired by seed, with 95% t intervals. The p-values are not corrected.")
        return over_seeds.paired(self._methods(), self._scores(main=True), caption)

    @property
    def cautions(self) -> list[str]:
        """What a reader must know before trusting the tables."""
        seeds, left = [frozenset(runs) for runs in self._methods().values()], self._planned.keys() - self._runs.keys()
        own = {
            f"Runs that are not finished, and so left out: {len(left):,}.": bool(left),
            "A method with one seed has no interval, and no test.": min(map(len, seeds)) == 1,
            "The methods have different seeds. A difference uses only those that both have.": len(set(seeds)) > 1,
            "Each private run spends its budget anew, and the sweep as a whole has the sum.": any(
                run.private for run in self._runs.values()
            ),
        }
        of_runs = dict.fromkeys(caution for run in self._runs.values() for caution in run.cautions)
        return [*(text for text, holds in own.items() if holds), *of_runs]

    def write(self, folder: str | Path) -> list[Path]:
        """Writes summary.csv, report.html, the tables and the chart into `folder`, and returns their paths."""
        folder, main, summary = Path(folder), self._scores(main=True), self.summary
        tables = {"means": self.means, "intervals": self.intervals, "paired": self.paired}
        chart = svg(len(main), _draw_scores, (self._methods(), tables["intervals"], main))
        written = [summary.write(folder / SUMMARY), *export(folder, tables, {"scores": chart})]
        written += [tables[name].write(folder / TABLES / f"{name}.csv") for name in ("intervals", "paired")]
        shown = summary.select(*summary.columns[: summary.columns.index("seed") + 1], *main, "scores_from")
        base = Path(os.path.relpath(self.folder, folder.resolve())).as_posix()
        write_page(folder / PAGE, "sweep.html", tables, runs=shown, base=base, chart=chart, cautions=self.cautions)
        return [*written, folder / PAGE]

    def __repr__(self) -> str:
        return "\n".join([repr(self.means), *self.cautions])

    def _repr_html_(self) -> str:
        return self.means._repr_html_() + self.paired._repr_html_() * bool(self.paired)


def check_own(folder: Path) -> None:
    """Raises if the folder has a file of a sweep's that no sweep wrote."""
    for name in () if (folder / INDEX).exists() else (SUMMARY, PAGE, TABLES, CHARTS):
        if (folder / name).exists():
            raise UserError(f"{folder / name} is not a sweep's, and is never replaced. Move it, or choose another out.")


def _read_index(folder: Path) -> dict[str, Swept]:
    """What was swept in each run. An earlier release kept no such list."""
    runs = read_versioned(file, FORMAT).get("runs") if (file := folder / INDEX).exists() else {}
    if not isinstance(runs, dict) or not all(isinstance(own, dict) for own in runs.values()):
        raise Damaged(f"{file} is damaged. Restore it from a backup.")
    return runs


def _without_seed(settings: Swept) -> Swept:
    return {key: value for key, value in settings.items() if key != "seed"}


def _dotted(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value and not prefix:
            yield from _dotted(value, f"{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


def _draw_scores(axes: Sequence["Axes"], drawn: tuple[over_seeds.Methods, Table, list[str]]) -> None:
    methods, intervals, scores = drawn
    names = list(methods)[:MOST_DRAWN]
    for panel, score in zip(axes, scores, strict=True):
        for place, name in enumerate(names):
            for found in intervals.where(method=name, score=score):
                values = [run[score] for run in methods[name].values() if run.get(score) is not None]
                panel.plot(values, [place + 0.15] * len(values), ".", color="#888")
                panel.plot([found["low"], found["high"]], [place] * 2, "-", found["mean"], place, "o", color="C0")
        panel.set(title=fill(score.replace("_", " "), 17), ylim=(len(names) - 0.5, -0.5))
        panel.set_yticks(range(len(names)), [name[:40] * (panel is axes[0]) for name in names])
    axes[0].plot([], [], "o-", color="C0", label="Mean, with its 95% interval")
    axes[0].plot([], [], ".", color="#888", label="One seed")
