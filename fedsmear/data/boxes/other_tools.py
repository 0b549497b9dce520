"""Recognising CVAT's and Label Studio's own files, which are not read, to name the export that is."""

import re
from collections.abc import Iterable
from pathlib import Path

from fedsmear.errors import UserError

HEAD = 2**16  # bytes
SUFFIXES = (".xml", ".json", ".csv", ".tsv")
EXPORTS = {"CVAT": 'choose Export dataset and the format "COCO 1.0"', "Label Studio": 'choose Export and "COCO"'}
SIGNS = (
    ("CVAT", rb"(?s)<annotations[\s>].*<(version|meta|image|track)[\s>]"),
    ("CVAT", rb'(?s)"tags"\s*:\s*\[.*"shapes"\s*:\s*\['),  # a backup
    ("CVAT", rb'(?s)"categories"\s*:\s*\{.*"items"\s*:\s*\['),  # Datumaro
    ("Label Studio", rb'"(from_name|(rectangle|polygon|ellipse)labels)"|\blead_time\b'),
    ("Label Studio", rb'(?s)\A(?=.*"data"\s*:\s*\{).*"(annotations|completions)"\s*:\s*\['),
)


def refuse_other_tools(files: Iterable[Path]) -> None:
    """For files in which no labels were found."""
    for file in (file for file in files if file.suffix.lower() in SUFFIXES):
        with file.open("rb") as stream:
            head = stream.read(HEAD)
        for tool, sign in SIGNS:
            if re.search(sign, head):
                raise UserError(
                    f"{file} is in {tool}'s own format, which is not read. In {tool}, {EXPORTS[tool]}, "
                    "and put that in its place."
                )
