"""A study that has been planned but not yet asked for, with what it would cost the labs."""

from pathlib import Path
from typing import Any

from fedsmear.configs.base import Frozen
from fedsmear.errors import UserError
from fedsmear.protocol.estimates import Expense
from fedsmear.runfolder import RunFolder
from fedsmear.server.deploy.register import Register, Study

FORMAT = 1


class Proposal(Frozen):
    """Settings that are known to give a plan, and that plan's cost at each lab."""

    format: int = FORMAT
    settings: dict[str, Any]
    positive: int | None
    out: Path | None
    epsilon: float | None  # of all its folds
    privacy: str  # in plain words
    releases: list[tuple[str, int]]  # what a lab may send, and how often at most
    expense: Expense
    remarks: list[str]


def submit(register: Register, proposal: Proposal, key: str = "") -> Study:
    """Puts a study last in the queue. However often one `key` is given, there is one study."""
    with register.changing():
        if proposal.out:
            RunFolder(proposal.out).check_free()
            if other := next((each for each in register.studies() if each.is_open and each.run == proposal.out), None):
                raise UserError(f"Study {other.id} is to use {proposal.out}. Choose another out=.")
        return register.add(proposal.settings, proposal.out, key, positive=proposal.positive)
