"""Finding images in folders, and reading their class from the folder they lie in."""

import os
from collections.abc import Collection
from itertools import filterfalse
from pathlib import Path

from fedsmear.data.image_files import FORMAT_NAMES, IMAGE_SUFFIXES
from fedsmear.data.own_split import are_split, without_split
from fedsmear.data.records import Record
from fedsmear.errors import UserError, some
from fedsmear.spelling import DISEASED, HEALTHY, fold

CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}


def files_below(root: Path) -> list[Path]:
    """Every file below `root`, in order, but for hidden ones and an operating system's clutter."""
    files: list[Path] = []
    visited: set[str] = set()
    for folder, subfolders, names in os.walk(root, followlinks=True, onerror=_cannot_list):
        real = os.path.realpath(folder)
        if real in visited:  # a link back to a folder already read
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(filterfalse(is_clutter, subfolders))
        files += map(Path(folder).joinpath, sorted(filterfalse(is_clutter, names)))
    return files


def find_files(root: Path) -> tuple[list[Path], list[Path]]:
    """The images below `root`, and the other files."""
    images, others = list[Path](), list[Path]()
    for path in files_below(root):
        (images if path.suffix.lower() in IMAGE_SUFFIXES else others).append(path)
    if not images:
        raise UserError(f"{root} holds no {FORMAT_NAMES} image.")
    return images, others


def is_clutter(name: str) -> bool:
    """Whether a file or folder is hidden, or an operating system's own."""
    return name.startswith(".") or name.lower() in CLUTTER


def _cannot_list(error: OSError) -> None:
    raise UserError(f"Cannot read the folder {error.filename}: {error.strerror}.")


def label_by_folder(
    root: Path, images: list[Path], level: int | None, known_names: Collection[str], by_site: bool, own_split: bool
) -> list[Record]:
    """A record for each image, with its class and site taken from its folders.

    `level` counts from 1, the folders directly in `root`. A folder above the class is the site. Train, val and test
    folders are neither classes nor sites, if `own_split` allows them to be the split.
    """
    names = [path.parts[len(root.parts) :] for path in images]  # `relative_to` takes seconds at a large lab
    own_split = own_split and are_split(map("/".join, names))

    def unsplit(folders: tuple[str, ...]) -> tuple[str, ...]:
        return without_split(folders) if own_split else folders

    written = {name[:-1] for name in names}
    usable = {folders: folders if level else unsplit(folders) for folders in written}
    if loose := ["/".join(name) for name in names if len(usable[name[:-1]]) < (level or 1)]:
        raise UserError(
            f"Not in a class folder: {some(loose, 3)}. Sort the images into one folder a class, "
            "or give a CSV file as data.manifest."
        )
    index = (
        level - 1 if level else _class_index(set(usable.values()), known_names, by_site, max(sorted(written), key=len))
    )

    sites = {folders: next(iter(unsplit(folders[:index])), None) for folders in usable.values()}

    def record(path: Path, name: tuple[str, ...]) -> Record:
        folders = usable[name[:-1]]
        return Record(path, "/".join(name), folders[index], site=sites[folders])

    return list(map(record, images, names))


def _class_index(
    folders: set[tuple[str, ...]], known_names: Collection[str], by_site: bool, example: tuple[str, ...]
) -> int:
    """Where the class stands among an image's folders; -1 is the image's own folder."""
    depths = {len(folder) for folder in folders}
    shared = next(
        (level for level in range(min(depths)) if len({folder[level] for folder in folders}) > 1), min(depths)
    )
    if depths == {shared + 1} or depths == {1}:
        return -1
    known = DISEASED | HEALTHY | {fold(name) for name in known_names}
    if len(depths) > 1 and all(fold(folder[-1]) in known for folder in folders):
        return -1  # such as a second copy of the class folders, nested in the first
    levels: dict[tuple[str, ...], int] = {}
    for index in (*range(min(depths)), -1):
        names = tuple(fold(folder[index]) for folder in folders)
        if known.intersection(names):
            levels.setdefault(names, index)
    # A lone outer folder named, say, "malaria" is a wrapper rather than the only class.
    varied = [index for names, index in levels.items() if len(set(names)) > 1] or list(levels.values())
    if len(varied) == 1:
        return varied[0]
    if by_site and min(depths) > 1:
        return 1
    raise UserError(
        f"Which folder in {'/'.join(example)} names the class? "
        "Add data.class_level=1 for the first, 2 for the second, and so on."
    )
