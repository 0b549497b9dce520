"""Rounds without differential privacy: labs train, a strategy combines their changes, and validation judges."""

from abc import abstractmethod
from collections.abc import Collection
from typing import ClassVar

import numpy as np

from fedsmear.progress import say
from fedsmear.protocol.results import CensusResult, Round
from fedsmear.protocol.training import CensusRequest, Train
from fedsmear.seeds import stream
from fedsmear.server.census import lengthened, training_size
from fedsmear.server.client_manager import StudyFailed
from fedsmear.server.federation import Federation
from fedsmear.server.trainer import RoundMethod
from fedsmear.strategies import strategy_for
from fedsmear.strategies.selection import select


class Averaging(RoundMethod):
    """Federated averaging, by the plan's strategy. A task says how a round is validated."""

    census: ClassVar[CensusRequest]
    prior: tuple[float, ...] = ()  # see `WithPrior`
    keeps_last = False  # whatever validation says

    def __init__(self, federation: Federation, member: int, census: CensusResult) -> None:
        super().__init__(federation, member)
        self.patience, self._strategy = self.plan.settings.train.patience, strategy_for(self.plan.settings.strategy)
        self._all_images = training_size(census["overall"], self.census)
        if not (member or self.plan.settings.train.round_images) and (
            notice := lengthened(self.plan.settings.train, census, self.census)
        ):
            say(notice)

    @abstractmethod
    def validate(self, number: int) -> dict[str, float]:
        """The current weights' validation figures."""

    @abstractmethod
    def beats(self, one: Round, other: Round) -> bool:
        """Whether a round is to be kept rather than an earlier one."""

    def losses(self, number: int) -> dict[str, float]:
        """Each lab's validation loss, in a task whose rules allow selecting by it."""
        raise NotImplementedError

    def take_round(self, number: int) -> Round:
        state, latest = self.state, Round()
        if self.plan.settings.selection.share < 1:
            latest["labs"] = self._selected(number)
        request = Train(member=self.member, round=number, all_images=self._all_images, prior=self.prior)
        latest["train_loss"] = self._aggregate(request, latest.get("labs", ()))
        latest |= self.validate(number)
        if (
            self.keeps_last
            or self.plan.settings.train.keep == "last"
            or all(self.beats(latest, earlier) for earlier in state.history)
        ):
            state.best, state.best_round = state.current, number
        return latest

    def finish(self) -> None:
        if all(entry["train_loss"] is None for entry in self.state.history):
            raise StudyFailed(f"No round of {self.plan.backbones[self.member].name} had enough labs that trained.")

    def _selected(self, number: int) -> list[str]:
        federation, settings = self.federation, self.plan.settings
        appeal = dict.fromkeys(federation.present(), 1.0)
        if settings.selection.by == "size":
            appeal |= {
                lab: own[self.census.images][0].sum() for lab, own in federation.collect_parts(self.census).items()
            }
        elif settings.selection.by == "loss":
            appeal |= self.losses(number)
        earlier = [entry["labs"] for entry in self.state.history]
        chosen = select(
            appeal, settings.selection.share, earlier, stream(settings.seed, "selection", self.member, number)
        )
        return list(federation.narrowed(federation.present(), chosen, self._strategy.fewest_labs()))

    def _aggregate(self, request: Train, labs: Collection[str]) -> float | None:
        """Moves the weights, and returns the training loss. If too few labs trained, the round changes nothing."""
        strategy, state, weights = self._strategy, self.state, self.state.current
        nothing = np.zeros(weights["parameters"].shape, np.float32)
        attached = weights | {name: state.memory.get(name, nothing) for name in strategy.extra_vectors}
        if strategy.needs_each:
            parts = self.federation.collect_parts(request, attached, labs, strategy.fewest_labs())
            answers = [part for part in parts.values() if part["share"]]
            if len(answers) < strategy.fewest_labs():
                return None
            change, loss = strategy.combine(answers), np.median([each["loss"] / each["share"] for each in answers])
        else:
            sums = self.federation.aggregate(request, attached, labs)
            if not sums["share"]:
                return None
            if thin := self.plan.compression(request.member):
                sums["parameters"] = thin.expand(sums["parameters"], request.round)
            change, loss = strategy.mean_change(sums), sums["loss"] / sums["share"]
            state.memory |= {name: (sums[name] / sums["share"]).astype(np.float32) for name in strategy.extra_vectors}
        change["parameters"] = strategy.step(change["parameters"], state.memory, request.round)
        state.current = {kind: np.add(value, change[kind], out=np.empty_like(value)) for kind, value in weights.items()}
        return float(loss)
