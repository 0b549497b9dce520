"""Rules about settings that depend on the labs. The coordinator runs them as it plans, and each lab as it joins."""

from fedsmear.configs.schema import StudySettings
from fedsmear.errors import UserError
from fedsmear.strategies import strategy_for
from fedsmear.strategies.selection import chosen_count

COMPRESSIBLE = ("fedavg", "fedprox")
SMALLEST_SUM = 3


def check_feasible(settings: StudySettings, labs: int, secure_sums: bool) -> None:
    """Raises a UserError for settings that cannot hold with so many labs."""
    strategy, name, selection = strategy_for(settings.strategy), settings.strategy.name, settings.selection
    chosen = chosen_count(labs, selection.share)
    unmask = "which secure sums hide. Drop it, or set privacy.secure_sums=false."
    if secure_sums and strategy.needs_each:
        raise UserError(f"{name} needs each lab's own update, {unmask}")
    if secure_sums and selection.by != "random":
        raise UserError(f"selection.by={selection.by} needs each lab's own {selection.by}, {unmask}")
    if secure_sums and chosen < min(labs, SMALLEST_SUM):
        raise UserError(f"selection.share leaves {chosen} labs a round, too few for a secure sum. Raise it.")
    if selection.by != "random" and selection.share == 1:
        raise UserError(f"selection.by={selection.by} does nothing while all labs train. Add selection.share.")
    if chosen < strategy.fewest_labs():
        raise UserError(f"{name} needs {strategy.fewest_labs()} labs a round to outvote the faulty, not {chosen}.")
    if settings.compression and name not in COMPRESSIBLE:
        raise UserError(f"{name} needs whole updates. Drop compression, or use {' or '.join(COMPRESSIBLE)}.")
    if (settings.compression or 0) > 2 * settings.train.rounds:
        raise UserError(f"Some weights would never be sent. Keep compression at most {2 * settings.train.rounds}.")
    if settings.compression and selection.share < 1:
        raise UserError("A lab that sits out a round would miss its coordinates' turn. Drop compression, or selection.")
