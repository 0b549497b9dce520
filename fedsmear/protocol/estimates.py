"""A study's expected traffic, memory and time at one lab, as they are kept. `expense.py` works them out."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Expense:
    """The most bytes that a lab should send and receive, and its peak memory in bytes."""

    sent: int
    received: int
    memory: int


@dataclass(frozen=True)
class StageWork:
    """A stage that asks a lab something: the messages of each kind, and their seconds in all."""

    name: str
    messages: dict[str, int]
    seconds: float


def total_seconds(stages: list[StageWork]) -> float:
    """The time of all stages."""
    return sum(stage.seconds for stage in stages)
