"""`fedsmear data check`: everything that would stop a study, found before one starts."""

from collections import Counter
from pathlib import Path
from typing import Any

from fedsmear.configs.compose import settings
from fedsmear.data.boxes.listing import list_fields
from fedsmear.data.inventory import take_inventory
from fedsmear.data.own_split import own_splits
from fedsmear.data.sources import classes_of, list_either
from fedsmear.splits import SPLITS


def check_data(source: str | Path, *overrides: str) -> dict[str, Any]:
    """Opens every image in a folder or manifest, and describes the set."""
    chosen = settings(f"data.root={source}", *overrides)
    by_site = chosen.partition == "site"
    listing = list_fields(chosen.data, by_site) if chosen.rules.labels == "boxes" else list_either(chosen.data, by_site)
    classes, detects = classes_of(listing.records), bool(listing.records[0].marks)
    positive = None if detects else chosen.rules.positive(classes, chosen.data.positive)
    inventory = take_inventory(listing.records, chosen.image)
    own = own_splits(inventory.records, inventory.groups)
    labels = Counter(name for each in inventory.placed or inventory.records for name in each.names)
    negatives = sum(not each.names for each in inventory.placed)
    boxes = {"detects": True, "negatives": negatives} | inventory.box_flaws() if detects else {}
    return boxes | {
        "images": len(inventory.records),
        "classes": {name: labels[name] for name in classes},
        "positive": None if positive is None else classes[positive],
        "patients": len({record.patient for record in listing.records}) if inventory.has_patients else None,
        "sites": dict(sorted(Counter(record.site for record in inventory.records if record.site).items())),
        "copies": [[kept.name, copy.name] for kept, copy in inventory.copies],
        "other_files": [path.relative_to(listing.root).as_posix() for path in listing.other_files],
        "synthetic": listing.synthetic,
        "joined_ids": listing.joined_ids,
        "splits": None
        if own is None
        else {name: int((own[inventory.groups] == split).sum()) for split, name in enumerate(SPLITS)},
    }
