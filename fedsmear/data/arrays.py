"""`fedsmear.Data`: images that are held in Python, as the records that files would give."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedsmear import plugins
from fedsmear.configs.data import DataSettings
from fedsmear.configs.images import LARGEST_SIDE, SMALLEST_SIDE
from fedsmear.data.classes import map_classes
from fedsmear.data.listing import Listing, finish_listing
from fedsmear.data.npz import MAX_BYTES, array_image
from fedsmear.data.own_split import split_named
from fedsmear.data.pixels import USUAL, Values, as_image, eight_bits, values_of
from fedsmear.data.records import Record
from fedsmear.errors import UserError, brief, some
from fedsmear.spelling import value_key

NAME = plugins.own_name("data")
PLACE = Path("<arrays>")  # stands where a folder would
COLUMNS = ("label", "patient", "site", "split")


class Data:
    """Images in memory, with their labels, patients and sites. An image's name in every table is its row, from 0.

    Args:
        images: An array or a tensor, with channels first, last or none; a list of those or of PIL images; or a
            torch `Dataset` of `(image, label)`, which is read once.
        labels: Each image's class, as a number or a name. `predict` needs none.
        patients: Each image's patient, whose images all stay in one split and at one lab.
        sites: Each image's site. Every site is a lab, unless `partition` is set.
        classes: The names of the labels 0, 1, and so on, or the order of labels that are names.
        splits: Each image's `train`, `validation` or `test`, in place of a drawn split.
    """

    def __init__(
        self,
        images: Any,
        labels: Any = None,
        patients: Any = None,
        sites: Any = None,
        classes: Any = None,
        splits: Any = None,
    ) -> None:
        self._images, carried = _read(images, more_given=patients is not None or sites is not None)
        given = dict(zip(COLUMNS, (labels, patients, sites, splits), strict=True))
        self._columns = {
            name: _column(f"{name}s", values, len(self))
            for name, own in given.items()
            if (values := carried.get(name) if own is None else own) is not None
        }
        found = set(self._columns.get("label", ()))
        if classes is None and found == set(range(len(named := getattr(images, "classes", ())))) and found:
            classes = named  # as torchvision's data sets have them
        self._has_order = classes is not None
        self.classes, self._names = _classes(found, None if classes is None else _column("classes", classes))
        if strange := [each for each in set(self._columns.get("split", ())) if split_named(str(each)) is None]:
            raise UserError(f"splits holds {strange[0]!r}. Write train, validation or test for each image.")

    @classmethod
    def of(cls, data: Any) -> "Data":
        """`data` itself, or the `Data` of a Dataset, of images alone or of `(images, labels)`.

        :meta private:
        """
        if isinstance(data, Data):
            return data
        labelled = (
            isinstance(data, tuple) and len(data) > 1 and getattr(data[1], "ndim", isinstance(data[1], list)) == 1
        )
        if labelled and len(data) > 2:
            raise UserError("Name what follows the labels: fedsmear.Data(images, labels, patients=..., sites=...).")
        return cls(*data) if labelled else cls(data)

    def __len__(self) -> int:
        return len(self._images)

    def __repr__(self) -> str:
        counts = (f"{len(set(values)):,} {name}s" for name, values in self._columns.items())
        return f"Data({', '.join([f'{len(self):,} images', *counts])})"

    @property
    def shape(self) -> tuple[int, int, int] | None:
        """The channels, height and width, if all images have the same.

        :meta private:
        """
        (height, width, channels), *others = {image.shape for image in self._images}
        return None if others else (channels, height, width)

    @property
    def side(self) -> int | None:
        """The `image.size` that keeps all of the images' detail, if they have one shape.

        :meta private:
        """
        sides = (self.shape or ())[1:]
        return min(LARGEST_SIDE, max(sides) * _repeats(*sides)) if sides else None

    def defaults(self) -> list[dict[str, Any]]:
        """The settings that suit these images.

        :meta private:
        """
        # `predict` need not wait for Hydra, nor for a study's settings.
        from fedsmear.configs.compose import Defaults, PrivateDefaults
        from fedsmear.configs.schema import StudySettings

        defaults = Defaults({"image.values": values_of(self._images)})
        if "site" in self._columns:
            defaults["partition"] = "site"
        if self._has_order and len(self.classes) == 2:
            try:
                StudySettings().rules.positive(self.classes, None)
            except UserError:  # the names do not tell, so it is class 1, as in scikit-learn
                defaults["data.positive"] = self.classes[1]
        usual = values_of(self._images, USUAL)
        return [defaults, *[PrivateDefaults({"image.values": usual})] * (usual != defaults["image.values"])]

    def fingerprint(self) -> str:
        """A digest of the images and of all that is said of them.

        :meta private:
        """
        digest = hashlib.sha256(repr((self._columns, self.classes, self.shape)).encode())
        for image in self._images:
            digest.update(image.tobytes())
        return digest.hexdigest()

    def records(self, values: Values | None, place: Path = PLACE) -> list[Record]:
        """A record for each image, which carries it in 8 bits. `values` is the setting `image.values`.

        :meta private:
        """
        records, digits = [], len(str(len(self) - 1))
        for row, pixels in enumerate(eight_bits(self._images, values)):
            label, patient, site, split = (
                self._columns[name][row] if name in self._columns else None for name in COLUMNS
            )
            if (times := _repeats(*pixels.shape[:2])) > 1:
                pixels = pixels.repeat(times, 0).repeat(times, 1)
            name = f"{row:0{digits}}"
            path = array_image(str(place / name), pixels[..., 0] if pixels.shape[2] == 1 else pixels)
            patient, site = (None if each is None else str(each) for each in (patient, site))
            record = Record(path, name, self._names.get(label, ""), patient, site, split=split and split_named(split))
            records.append(record)
        return records

    def in_order(self, found: Sequence[str], mapped: bool) -> tuple[str, ...]:
        """The classes that were found, in the order of the labels' numbers or of `classes`.

        :meta private:
        """
        order = {value_key(name): place for place, name in enumerate(self.classes)}
        if not mapped and (absent := [name for name in self.classes if value_key(name) not in map(value_key, found)]):
            raise UserError(f"No image is of the class {some(absent)}. Add some, or leave it out of classes.")
        return tuple(sorted(found, key=lambda name: order.get(value_key(name), len(order))))

    def listing(self, data: DataSettings, values: Values | None) -> Listing:
        """What `list_images` gives for files.

        :meta private:
        """
        if data.root or data.manifest or data.group_by or data.patient_column not in (None, "none"):
            raise UserError("data.root, data.manifest and their columns are for files. Drop them, or the arrays.")
        if "label" not in self._columns:
            raise UserError("These images have no labels. Give fedsmear.Data(images, labels).")
        return finish_listing(data, PLACE, map_classes(self.records(values), data.class_map or {}), [])


def lent_data() -> Data:
    """The `data=` of this call."""
    data: Data = plugins.load("data", NAME)
    return data


class HeldImages(type(Path())):  # type: ignore[misc]
    """A `Data` where a folder of images is expected."""

    records: list[Record]

    @classmethod
    def of(cls, images: Any, values: Values | None, number: int = 0) -> Self:
        """`number` tells it from the others of one call."""
        held = cls(f"{PLACE}{number or ''}")
        held.records = Data.of(images).records(values, held)
        return held


def is_path(source: Any) -> bool:
    """Whether a source of images names a file or a folder."""
    return isinstance(source, str) or hasattr(source, "__fspath__")


def _repeats(height: int, width: int) -> int:
    """How often a tiny image's pixels are repeated to reach the least side. Unlike resizing, that can be undone."""
    return math.ceil(SMALLEST_SIDE / max(height, width))


def _read(images: Any, more_given: bool) -> tuple[list[np.ndarray], dict[str, list[Any]]]:
    """Each image as (height, width, channels), and the columns that a Dataset's items carry."""
    if is_path(images) or isinstance(images, Mapping) or hasattr(images, "batch_sampler"):
        raise UserError("images takes arrays or a Dataset. Give a folder as data.root, and a DataLoader's .dataset.")
    read, size, carried = list[np.ndarray](), 0, dict[str, list[Any]]()
    for row, item in enumerate(_items(images)):
        if isinstance(item, Mapping) and "image" in item:
            item, beside = item["image"], {name: item[name] for name in COLUMNS if name in item}
        elif isinstance(item, tuple | list) and item and (hasattr(item[0], "shape") or hasattr(item[0], "mode")):
            if len(item) > 2 and not more_given:
                raise UserError("A Dataset's items are (image, label). Give the rest as patients= and sites=.")
            item, beside = item[0], dict(zip(COLUMNS, item[1:2], strict=False))
        else:
            beside = {}
        image = as_image(item, row)
        read.append(image if hasattr(images, "ndim") else image.copy())  # a Dataset may use one buffer again
        if (size := size + image.size) > MAX_BYTES:
            raise UserError(f"The images hold more than {MAX_BYTES // 10**9} billion values. Save them as files.")
        for name, value in beside.items():
            carried.setdefault(name, []).append(value)
    if not read:
        raise UserError("There are no images in the data.")
    return read, carried


def _items(images: Any) -> Iterable[Any]:
    if getattr(images, "ndim", 3) not in (3, 4) and images.dtype != object and len(images):
        raise UserError(f"images has the shape {tuple(images.shape)}. It must be images x height x width, or 4D.")
    # torch's IterableDataset inherits a `__getitem__` that raises, and a Dataset need not raise at its end.
    if hasattr(images, "__iter__"):
        return iter(images)
    if hasattr(images, "__len__") and hasattr(images, "__getitem__"):
        return (images[row] for row in range(len(images)))
    raise UserError(f"images takes an array, a list of images or a Dataset with a length, not {brief(repr(images))}.")


def _column(name: str, values: Any, count: int | None = None) -> list[Any]:
    """Whole numbers or text, by position."""
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise UserError(f"{name} takes a list, an array or a column, not {brief(repr(values), 60)}.")
    rows: Any = values.to_numpy(dtype=object) if hasattr(values, "to_numpy") else values
    cells = [_cell(name, row, each) for row, each in enumerate(rows.tolist() if hasattr(rows, "tolist") else rows)]
    if count not in (None, len(cells)):
        raise UserError(f"There are {count:,} images, but {len(cells):,} {name}. Give one for each image.")
    return cells


def _cell(name: str, row: int, value: Any) -> int | str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        if len(value) != 1:
            raise UserError(f"{name}[{row}] has {len(value)} values. Give one for each image: of one-hot rows, argmax.")
        return _cell(name, row, value[0])
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    if value is None or text.strip().lower() in ("", "nan", "<na>", "nat"):
        raise UserError(f"{name}[{row}] is missing (NaN or empty). Fill it in, or remove that image.")
    if isinstance(value, float) and name == "labels":
        raise UserError(f"labels[{row}] is {value}. A class is a whole number or a name.")
    return text


def _classes(labels: set[Any], named: Sequence[Any] | None) -> tuple[tuple[str, ...], dict[Any, str]]:
    """The classes whose order is known, and each label's class."""
    numbers = all(isinstance(label, int) for label in labels)
    if named is None:
        return tuple(map(str, sorted(labels))) if numbers else (), {label: str(label) for label in labels}
    classes = tuple(map(str, named))
    if len(set(classes)) < len(classes):
        raise UserError(f"classes names one class twice: {some(classes, 10)}.")
    names: dict[Any, str] = dict(zip(named, classes, strict=True))
    names = dict(enumerate(classes)) if numbers and not labels <= set(named) else names
    if strange := sorted(labels - set(names), key=str):
        raise UserError(f"The label {strange[0]!r} is not among the classes, {some(classes)}, which count from 0.")
    return classes, names
