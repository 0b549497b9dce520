"""`predict` and `evaluate`."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import fedsmear
from fedsmear.errors import UserError
from fedsmear.fusion.boxes import CLASS
from fedsmear.inference.detect import Detections, summary_files
from fedsmear.models.detector.bundle import is_detector
from fedsmear.models.drift import LIMIT
from fedsmear.progress import say
from fedsmear.report.wording import box_flaws, box_lines, gaps, score_lines


def predict(arguments: Namespace) -> None:
    out: Path = arguments.out
    if out.is_dir():
        raise UserError(f"{out} is a folder. Give --out a file name, such as {out / 'cells.csv'}.")
    written = (out, *summary_files(out)) if is_detector(arguments.model) else (out,)
    _spare_inputs(written, [*arguments.images, *arguments.model.glob("*")])
    for file in written:
        if file.resolve().exists() and not arguments.force:
            raise UserError(f"{file} exists. Give --out another name, or add --force to replace it.")
    overlays = out.with_name(f"{out.stem}-explained") if arguments.explain == "" else arguments.explain
    options = {name: getattr(arguments, name) for name in ("device", "min_score", "patient_pattern")}
    found = fedsmear.predict(arguments.model, *arguments.images, explain=overlays, **options)
    _spare_inputs(written, found.paths)
    found.write_csv(out)
    if isinstance(found, Detections):
        counts = Counter(found.classes[int(label)] for own in found.boxes for label in own[:, CLASS])
    else:
        counts = Counter(found.labels)
    print(f"Wrote {out}: " + ", ".join(f"{counts[name]:,} {name}" for name in found.classes) + ".")
    if isinstance(found, Detections):
        by_image, by_patient = summary_files(out)
        more = f" and {by_patient}." if found.patients else ". For patients too, give --patient-pattern or a manifest."
        print(f"Counts are in {by_image}{more}", found.counted, sep="\n")
        if arguments.min_score is None:
            print("These boxes pass the thresholds that validation chose. To compute AP, add --min-score 0.")
    elif found.unlike_training:
        say(
            f"Warning: these images are unlike the training data (drift score {found.drift:.1f}, limit {LIMIT:g}). "
            "The predictions may be wrong. Check the stain, the microscope and how the cells were cut out."
        )
    if overlays:
        print(f"Overlays are in {overlays}.")


def _spare_inputs(written: Sequence[Path], read: Sequence[Path]) -> None:
    """Not even --force replaces what is being read, under whatever name or link."""
    for file in filter(Path.exists, map(Path.resolve, written)):
        if any(source.exists() and source.samefile(file) for source in read):
            raise UserError(f"{file} is one of the inputs, which are never replaced. Give --out another name.")


def evaluate(arguments: Namespace) -> None:
    scores = fedsmear.evaluate(
        arguments.model, arguments.source, *arguments.overrides, include_seen=arguments.include_seen
    )
    if (seen := scores["seen"])["images"]:
        whose = f" of {seen['patients']:,} patients" if seen["patients"] else ""
        fate = "were left out; --include-seen keeps them" if seen["left_out"] else "are counted, so scores are too high"
        told = f"{seen['images']:,} images{whose} that the model was trained or validated on {fate}."
        (say if arguments.json else print)(told)
    if arguments.json:
        print(json.dumps(scores, indent=1))
        return
    whose = (
        f" of {scores['patients']:,} patients"
        if scores["patients"]
        else " (no patient ids: intervals treat images as independent)"
    )
    if "detects" in scores:
        print(f"{scores['images']:,} fields{whose}:", *box_lines(scores), *box_flaws(scores), sep="\n")
        return
    print(f"{scores['images']:,} images{whose}:", *score_lines(scores), sep="\n")
    for gap in gaps(scores, scores["classes"], scores["positive"]):
        print(gap)
    for name, row in zip(scores["classes"], scores["confusion"], strict=True):
        print(
            f"{name} was called: "
            + ", ".join(f"{called} {count:,}" for called, count in zip(scores["classes"], row, strict=True))
        )
    for column, groups in scores["subgroups"].items():
        for value, group in groups.items():
            print(f"{column} = {value}, {group['images']:,} images:", *score_lines(group), sep="\n")


def export(arguments: Namespace) -> None:
    gap = fedsmear.export(arguments.model, arguments.out)
    print(f"Wrote model.onnx and model-card.html into {arguments.out}. It agrees with `predict` to {gap:.0e}.")
