"""Downloading public data sets."""

import hashlib
import tempfile
import urllib.request
import zipfile
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path, PurePosixPath

from fedsmear.errors import UserError
from fedsmear.folders import check_unused
from fedsmear.progress import progress_bar

MEGABYTE = 10**6


@dataclass(frozen=True)
class PublicSet:
    """Where a data set is, how its archive is verified, and whom to credit."""

    url: str
    sha256: str
    max_bytes: int
    credit: str


PUBLIC_SETS = {
    "nih-cells": PublicSet(
        url="https://data.lhncbc.nlm.nih.gov/public/Malaria/cell_images.zip",
        sha256="0a949556b2414159b5100192609805376654c4266d8d187be9b1922fad43c668",
        max_bytes=1000 * MEGABYTE,
        credit="U.S. National Library of Medicine; Rajaraman et al. 2018, doi:10.7717/peerj.4568",
    )
}


def fetch(source: PublicSet, folder: Path, mirror: str | None = None) -> int:
    """Downloads, verifies and unpacks into class folders. Returns the number of images."""
    check_unused(folder)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".fetch-") as scratch:
        archive, unpacked = Path(scratch, "download.zip"), Path(scratch, "unpacked")
        _download(mirror or source.url, archive, source)
        count = _unpack(archive, unpacked)
        unpacked.replace(folder)
    return count


def _download(url: str, archive: Path, source: PublicSet) -> None:
    digest = hashlib.sha256()
    try:
        with urllib.request.urlopen(url, timeout=60) as response, archive.open("wb") as file:
            megabytes = -(-int(response.headers.get("Content-Length", 0)) // MEGABYTE)
            with progress_bar("Downloading", megabytes, "MB") as bar:
                while file.tell() <= source.max_bytes and (chunk := response.read(MEGABYTE)):
                    file.write(chunk)
                    digest.update(chunk)
                    bar.update()
    except (OSError, ValueError, HTTPException) as error:
        raise UserError(f"Could not download {url}: {error}. Check the connection, or use --mirror.") from error
    if digest.hexdigest() != source.sha256:
        raise UserError(f"The download from {url} does not have the expected SHA-256. Nothing was kept.")


def _unpack(archive: Path, folder: Path) -> int:
    """Keeps only `class/image.png`, so the archive's outer and repeated folders disappear."""
    with zipfile.ZipFile(archive) as contents:
        images = {
            PurePosixPath(name).parts[-2:]: name
            for name in contents.namelist()
            if name.endswith(".png") and not any(part.startswith(".") for part in name.split("/"))
        }
        for parts, name in images.items():
            target = folder.joinpath(*parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(contents.read(name))
    return len(images)
