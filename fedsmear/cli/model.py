"""`predict` and `evaluate`."""

import json
from argparse import Namespace
from collections import Counter
from pathlib import Path

import fedsmear
from fedsmear.errors import UserError
from fedsmear.report.wording import score_lines


def predict(arguments: Namespace) -> None:
    out: Path = arguments.out
    if out.is_dir():
        raise UserError(f"{out} is a folder. Give --out a file name, such as {out / 'cells.csv'}.")
    if out.exists() and not arguments.force:
        raise UserError(f"{out} exists. Give --out another name, or add --force to replace it.")
    overlays = out.with_name(f"{out.stem}-explained") if arguments.explain == "" else arguments.explain
    found = fedsmear.predict(arguments.model, *arguments.images, explain=overlays, device=arguments.device)
    found.write_csv(out)
    counts = Counter(found.labels)
    print(f"Wrote {out}: " + ", ".join(f"{counts[name]:,} {name}" for name in found.classes) + ".")
    if overlays:
        print(f"Overlays are in {overlays}.")


def evaluate(arguments: Namespace) -> None:
    scores = fedsmear.evaluate(arguments.model, arguments.source, *arguments.overrides)
    if arguments.json:
        print(json.dumps(scores, indent=1))
        return
    whose = (
        f" of {scores['patients']:,} patients" if scores["patients"] else " (no patient ids: intervals resample images)"
    )
    print(f"{scores['images']:,} images{whose}:", *score_lines(scores), sep="\n")
    for name, row in zip(scores["classes"], scores["confusion"], strict=True):
        print(
            f"{name} was called: "
            + ", ".join(f"{called} {count:,}" for called, count in zip(scores["classes"], row, strict=True))
        )
    for column, groups in scores["subgroups"].items():
        for value, group in groups.items():
            print(f"{column} = {value}, {group['images']:,} images:", *score_lines(group), sep="\n")
