"""`audit` and `lab audit`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from fedsmear.audit.lab import audit_lab
from fedsmear.audit.run import AUDITS, audit_run
from fedsmear.client.deploy.home import LabHome


def run(arguments: Namespace) -> int:
    """Audits a finished simulation. The exit status is 3 if it finds a fault."""
    only = [name.strip().replace("-", "_") for name in arguments.only.split(",")] if arguments.only else AUDITS
    return _show(audit_run(arguments.run, only, arguments.effort, arguments.out), arguments.out or arguments.run)


def lab(arguments: Namespace) -> int:
    """Audits a real lab's accounts and its latest model. The exit status is 3 if it finds a fault."""
    return _show(*audit_lab(LabHome.open(arguments.home), arguments.study, arguments.receipt, arguments.effort))


def _show(results: dict[str, Any], folder: Path) -> int:
    print(*results["verdict"], f"The evidence, and what was not tested: {folder / 'audit.html'}", sep="\n")
    return 0 if results["passed"] else 3
