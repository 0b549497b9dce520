"""`data check`, `data fetch` and `data synthetic`."""

import json
from argparse import Namespace

import fedsmear
from fedsmear.data import fetch as public
from fedsmear.data.image_files import FORMAT_NAMES
from fedsmear.data.listing import describe_joined
from fedsmear.errors import UserError, some
from fedsmear.folders import filling
from fedsmear.simulation.synthetic import write_fields, write_smears

MOST_PATIENTS = 50_000


def check(arguments: Namespace) -> None:
    found = fedsmear.check_data(arguments.source, *arguments.overrides)
    if arguments.json:
        print(json.dumps(found, indent=1))
        return
    from fedsmear.report.wording import box_flaws

    detects = "detects" in found
    print(f"{found['images']:,} {'synthetic ' if found['synthetic'] else ''}images, all readable.")
    for name, count in found["classes"].items():
        print(f"  {name}: {count:,}{' boxes' * detects}{' (the positive class)' * (name == found['positive'])}")
    if detects:
        print(f"Images without a box: {found['negatives']:,}.", *box_flaws(found), sep="\n")
    if found["patients"]:
        print(f"{found['patients']:,} patients.")
    else:
        print("No patient ids, so a study would split by image. Give a manifest or data.patient_pattern if you can.")
    if found["joined_ids"]:
        print(describe_joined(found["joined_ids"]))
    if splits := found["splits"]:
        parts = [f"{name} {f'{count:,}' if count else 'drawn from train'}" for name, count in splits.items()]
        rest = found["images"] - sum(splits.values())
        print(
            f"A study keeps the data's own split: {', '.join(parts)}." + f" It splits the other {rest:,}." * bool(rest)
        )
    if found["sites"]:
        print("Sites: " + some([f"{site} ({count:,})" for site, count in found["sites"].items()], 20) + ".")
    if copies := [f"{copy} = {kept}" for kept, copy in found["copies"]]:
        print(f"{len(copies):,} exact copies are set aside: {some(copies, 3)}.")
    if others := found["other_files"]:
        why = "images are not listed in the label file" if detects else f"files are not {FORMAT_NAMES}"
        print(f"{len(others):,} {why}, and are not used: {some(others, 3)}.")


def fetch(arguments: Namespace) -> None:
    source = public.PUBLIC_SETS[arguments.name]
    count = public.fetch(source, arguments.folder, arguments.mirror)
    print(f"Verified and unpacked {count:,} images into {arguments.folder}.\nCredit: {source.credit}")


def synthetic(arguments: Namespace) -> None:
    if not 1 <= arguments.patients <= MOST_PATIENTS:
        raise UserError(f"--patients must be from 1 to {MOST_PATIENTS:,}.")
    write, what = (write_fields, "fields") if arguments.fields else (write_smears, "cells")
    with filling(arguments.folder) as draft:
        count = write(draft, arguments.patients)
    print(f"Drew {count:,} synthetic {what} in {arguments.folder}.")
