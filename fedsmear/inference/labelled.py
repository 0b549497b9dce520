"""A saved model, and labelled images read as it takes them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from fedsmear import plugins
from fedsmear.configs.compose import Words, check_takes, settings
from fedsmear.configs.schema import Settings
from fedsmear.configs.task_rules import TASK_RULES
from fedsmear.data.arrays import NAME, Data, is_path
from fedsmear.data.cache import PixelCache
from fedsmear.data.imageset import ImageSet
from fedsmear.data.inventory import Inventory, take_inventory
from fedsmear.data.sources import list_for, spelt_as
from fedsmear.data.splits import seen_by
from fedsmear.errors import UserError
from fedsmear.inference.predictor import Predictor
from fedsmear.models.manifest import opened_manifest, task_in

Kind = TypeVar("Kind", bound=Predictor[Any])


@dataclass(frozen=True)
class Labelled(Generic[Kind]):
    """A model and the images to try it on."""

    predictor: Kind
    settings: Settings
    inventory: Inventory
    images: ImageSet
    seen: np.ndarray  # for each image, whether its patient trained or validated the model


@contextmanager
def labelled_images(
    load: Callable[[Path, str, Any], Kind],
    model: Path,
    source: Any,
    overrides: Sequence[Words],
    takes: Sequence[str],
    include_seen: bool,
    module: Any = None,
) -> Iterator[Labelled[Kind]]:
    """Opens both. `takes` are the keys that `overrides` may set, where a final `*` stands for anything."""
    check_takes(overrides, takes)
    where = f"data.root={source}" if is_path(source) else "data.arrays=true"
    with opened_manifest(model, verify=False) as manifest:
        preset = TASK_RULES[task_in(manifest)].preset
    chosen = settings(f"preset={preset}", where, *overrides)
    predictor = load(model, chosen.device, module)
    bundle = predictor.bundle
    with plugins.lending("data", {} if is_path(source) else {NAME: Data.of(source)}):
        listing = list_for(chosen.data, chosen.rules.labels, known=bundle.classes, values=bundle.image.values)
    records = spelt_as(listing.records, bundle.classes, "model")
    with closing(PixelCache(bundle.image.size)) as cache:
        inventory = take_inventory(records, bundle.image, cache.append)
        seen = seen_by(model, inventory)
        if seen.all() and not include_seen:
            raise UserError(
                f"Every image in {source if is_path(source) else 'the data'} is of a patient who trained or validated "
                "this model, so its scores would be too high. "
                "Use other patients or, if these only share their ids, add --include-seen."
            )
        yield Labelled(predictor, chosen, inventory, ImageSet.of(inventory, cache, bundle.classes), seen)
