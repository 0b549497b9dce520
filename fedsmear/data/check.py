"""`fedsmear data check`: everything that would stop a study, found before one starts."""

from collections import Counter
from pathlib import Path
from typing import Any

from fedsmear.configs.compose import settings
from fedsmear.data.classes import positive_class, study_classes
from fedsmear.data.inventory import take_inventory
from fedsmear.data.listing import list_images


def check_data(source: str | Path, *overrides: str) -> dict[str, Any]:
    """Opens every image in a folder or manifest, and describes the set."""
    chosen = settings(f"data.root={source}", *overrides)
    listing = list_images(chosen.data, by_site=chosen.partition == "site")
    classes = study_classes(listing.records)
    positive = positive_class(classes, chosen.data.positive)
    inventory = take_inventory(listing.records, chosen.image)
    labels = Counter(record.label for record in inventory.records)
    return {
        "images": len(inventory.records),
        "classes": {name: labels[name] for name in classes},
        "positive": None if positive is None else classes[positive],
        "patients": len({record.patient for record in listing.records}) if inventory.has_patients else None,
        "sites": dict(sorted(Counter(record.site for record in inventory.records if record.site).items())),
        "copies": [[kept.name, copy.name] for kept, copy in inventory.copies],
        "other_files": [path.relative_to(listing.root).as_posix() for path in listing.other_files],
        "synthetic": listing.synthetic,
    }
