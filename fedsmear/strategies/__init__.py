"""Aggregation, one algorithm a file. Plans name strategies, so torch is loaded only where a lab trains with one."""

from fedsmear import plugins
from fedsmear.configs.federation import StrategySettings
from fedsmear.errors import UserError, did_you_mean
from fedsmear.strategies.fedavg import FedAvg, LocalRound
from fedsmear.strategies.fedopt import FedAdam, FedAvgM, FedYogi
from fedsmear.strategies.fedprox import FedProx
from fedsmear.strategies.qfedavg import QFedAvg
from fedsmear.strategies.robust import Krum, Median, TrimmedMean
from fedsmear.strategies.scaffold import Scaffold
from fedsmear.strategies.watched import watched

__all__ = ["BUILT_IN", "FedAvg", "LocalRound", "strategy_for"]

BUILT_IN: dict[str, type[FedAvg]] = {
    "fedavg": FedAvg,
    "fedprox": FedProx,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "scaffold": Scaffold,
    "qfedavg": QFedAvg,
    "median": Median,
    "trimmed_mean": TrimmedMean,
    "krum": Krum,
}


def strategy_for(settings: StrategySettings) -> FedAvg:
    """The built-in or plugged-in strategy that the settings name."""
    name, known = settings.name, [*BUILT_IN, *plugins.installed("strategies")]
    plugins.check_lent("strategies", name)
    if name not in known:
        raise UserError(f"There is no strategy {name}.{did_you_mean(name, known)} Choose from {', '.join(known)}.")
    if name in BUILT_IN:
        return BUILT_IN[name](settings)
    return watched(name.removeprefix(plugins.OWN), plugins.load("strategies", name), settings)
