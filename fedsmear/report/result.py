"""What a finished run gives back in Python: its metrics.json, with its folder, headline scores and tables."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from fedsmear.errors import UserError
from fedsmear.report.metrics import BALANCED, FUSED, OWN_METRICS
from fedsmear.report.predictions import PREDICTIONS, has_predictions, read_predictions
from fedsmear.report.publish import COLUMNS, read_results, tidy
from fedsmear.report.table import Table
from fedsmear.report.task_report import report_for
from fedsmear.runfolder import RunFolder

if TYPE_CHECKING:
    from torch import nn


class Result(dict[str, Any]):
    """A finished run: the dict that its metrics.json holds, with headline scores and tables.

    Args:
        figures: What metrics.json holds.
        folder: The run's folder.
    """

    def __init__(self, figures: Mapping[str, Any], folder: str | Path) -> None:
        super().__init__(figures)
        self.folder = Path(folder)

    @property
    def model(self) -> Path:
        """The bundle's folder, which `predict`, `evaluate` and `export` take."""
        if self.folds:
            raise UserError("A cross-validation has no one model. Take a fold's, such as result.folds[0].model.")
        return self.folder / "model"

    @property
    def modules(self) -> dict[str, "nn.Module"]:
        """Each trained network by name, on the CPU. One from `model=` is a new instance of your own module."""
        return _modules(self.model)

    @property
    def module(self) -> "nn.Module":
        """The trained network of a study that has one."""
        if len(modules := self.modules) > 1:
            raise UserError(f"This run trained several networks. Take one of result.modules: {', '.join(modules)}.")
        return next(iter(modules.values()))

    @property
    def folds(self) -> list["Result"]:
        """Each fold of a cross-validation. Another run has none."""
        return [results(self.folder / f"fold-{number + 1}") for number in range(len(self.get("folds", ())))]

    @property
    def headline(self) -> dict[str, float | None]:
        """The shipped model's test scores by name: exact unless `noised`, and the mean over any folds."""
        if "folds" in self:
            return {name: score["mean"] for name, score in self["models"][FUSED].items()}
        overall = self.get("exact", self["test"])["overall"]
        return {name: overall and overall["models"][FUSED][name]["value"] for name in report_for(self).shown}

    @property
    def own_metrics(self) -> dict[str, float]:
        """The scores of the `metrics` hooks by name, as the mean over any folds."""
        return dict(self.get(OWN_METRICS, {}))

    @property
    def noised(self) -> bool:
        """Whether the headline is the noised scores, as in a private study with `lab.exact_scores=false`."""
        first = self.folds[0] if "folds" in self else self
        return first["privacy"]["differential_privacy"] and "exact" not in first

    @property
    def accuracy(self) -> float | None:
        """The headline's accuracy."""
        return self.headline.get("accuracy")

    @property
    def balanced_accuracy(self) -> float | None:
        """The headline's balanced accuracy."""
        return self.headline.get(BALANCED)

    @property
    def f1(self) -> float | None:
        """The headline's F1: the positive class's or, with more than two classes, their mean."""
        return self.headline.get("f1")

    @property
    def roc_auc(self) -> float | None:
        """The headline's ROC-AUC."""
        return self.headline.get("roc_auc")

    @property
    def scores(self) -> Table:
        """The rows of metrics.csv: every model's test scores with their 95% intervals, overall and at each lab."""
        return self._of_folds("scores") if "folds" in self else Table(COLUMNS, tidy(self))

    @property
    def history(self) -> Table:
        """A row for each model and round, with its losses and validation scores."""
        if "folds" in self:
            return self._of_folds("history")
        trained = self.get("training", {}).items()
        return Table.from_dicts({"model": name} | figures for name, own in trained for figures in own["history"])

    @property
    def predictions(self) -> Table:
        """The rows of predictions.csv: each test image's lab, patient, label and probabilities."""
        if not has_predictions(file := self.folder / PREDICTIONS):
            raise UserError(
                f"{self.folder} has no {PREDICTIONS} of its test images. Only a simulation writes one, "
                "not with lab.exact_scores=false, and not in release 0.6.0 or before."
            )
        return read_predictions(file)

    def _of_folds(self, table: str) -> Table:
        folds = enumerate(self.folds, 1)
        return Table.from_dicts({"fold": number} | row for number, fold in folds for row in getattr(fold, table))

    def _repr_html_(self) -> str:
        caption = f"{'Noised test' if self.noised else 'Test'} scores of {self.folder}"
        return Table.from_dicts([self.headline], caption).to_html()


yaml.SafeDumper.add_representer(Result, yaml.SafeDumper.represent_dict)  # it takes no subclass of dict by itself


def _modules(model: Path) -> dict[str, "nn.Module"]:
    from fedsmear.models.bundle import load_bundle  # torch takes seconds to load, and scores need none
    from fedsmear.models.compute import choose_device

    return load_bundle(model, choose_device("cpu")).modules()


def results(run: str | Path, model: Any = None) -> Result:
    """The result of a finished run, of this release or an earlier one.

    Args:
        run: The run's folder.
        model: The `model=` that the run was given, for `Result.module` in another program.
    """
    folder = RunFolder(Path(run).resolve())
    if not folder.facts()["finished"]:
        raise UserError(f"{folder.path} is not finished. Run {folder.resume_command} first.")
    if model is not None:
        from fedsmear.models.recall import recalled, remember

        with recalled(folder.path / "model", model):
            _modules(folder.path / "model")  # refuses another module
            remember(folder.path / "model")
    return Result(read_results(folder.path), folder.path)
