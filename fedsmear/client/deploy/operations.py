"""What a lab's staff do to its folder. Nothing here asks or prints, so that any front end can call it."""

import json
from pathlib import Path
from typing import Any

from fedsmear.client.deploy.home import LabHome
from fedsmear.errors import UserError
from fedsmear.folders import remove
from fedsmear.privacy.filter import Account


def connection(home: LabHome) -> dict[str, str] | None:
    """The running lab's `state` and `since`, or None if it is not running."""
    running = home.service.is_running() and home.status_file.exists()
    return json.loads(home.status_file.read_bytes()) if running else None


def budget_use(home: LabHome) -> tuple[list[Account], int]:
    """The account of each patient who has a bound, and the number of patients who have none."""
    accounts = home.store().ledger.accounts(home.settings().policy.unit).values()
    bounded = [account for account in accounts if account.is_bounded]
    return bounded, len(accounts) - len(bounded)


def reports(home: LabHome) -> list[Path]:
    """The lab's own report of each study, oldest first."""
    return sorted(home.folder.glob("results/*/report.html"), key=lambda file: file.stat().st_mtime)


def release_log(home: LabHome, receipt: str | None = None) -> list[dict[str, Any]]:
    """Every entry of the release log, once its chain is verified and is found to hold `receipt`."""
    entries = home.store().releases.verified()
    if receipt and receipt not in {entry["receipt"] for entry in entries}:
        raise UserError(
            "The release log does not hold this receipt: it is another lab's, or the log was cut or replaced."
        )
    return entries


def purge_cache(home: LabHome) -> Path:
    """Deletes the cache and the index of images, and returns where the cache was."""
    remove(cache := home.store().cache)
    remove(home.index.folder)
    home.mark_changed()
    return cache
