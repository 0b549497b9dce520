"""`data check`, `data fetch` and `data synthetic`."""

import json
from argparse import Namespace

from fedsmear.data import fetch as public
from fedsmear.data.check import inspect_data
from fedsmear.errors import UserError
from fedsmear.folders import filling
from fedsmear.simulation.synthetic import write_fields, write_smears

MOST_PATIENTS = 50_000


def check(arguments: Namespace) -> None:
    """Describes a data set, in words or as JSON."""
    found, data_check = inspect_data(arguments.source, *arguments.overrides)
    print(json.dumps(found, indent=1) if arguments.json else "\n".join(data_check.lines(found)))


def fetch(arguments: Namespace) -> None:
    """Downloads a public data set."""
    source = public.PUBLIC_SETS[arguments.name]
    count = public.fetch(source, arguments.folder, arguments.mirror)
    print(f"Verified and unpacked {count:,} images into {arguments.folder}.\nCredit: {source.credit}")


def synthetic(arguments: Namespace) -> None:
    """Draws a synthetic data set."""
    if not 1 <= arguments.patients <= MOST_PATIENTS:
        raise UserError(f"--patients must be from 1 to {MOST_PATIENTS:,}.")
    write, what = (write_fields, "fields") if arguments.fields else (write_smears, "cells")
    with filling(arguments.folder) as draft:
        count = write(draft, arguments.patients)
    print(f"Drew {count:,} synthetic {what} in {arguments.folder}.")
