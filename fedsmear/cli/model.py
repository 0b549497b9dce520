"""`predict` and `evaluate`."""

import json
from argparse import Namespace
from pathlib import Path

import fedsmear
from fedsmear.inference.predict import predict_to_file
from fedsmear.progress import say
from fedsmear.report.wording import box_flaws, box_lines, gaps, score_lines


def predict(arguments: Namespace) -> None:
    out: Path = arguments.out
    overlays = out.with_name(f"{out.stem}-explained") if arguments.explain == "" else arguments.explain
    options = {name: getattr(arguments, name) for name in ("device", "min_score", "patient_pattern")}
    found = predict_to_file(arguments.model, arguments.images, out, arguments.force, explain=overlays, **options)
    counts = ", ".join(f"{count:,} {name}" for count, name in zip(found.counts(), found.classes, strict=True))
    print(f"Wrote {out}: {counts}.", *found.remarks(out), sep="\n")
    for warning in found.warnings():
        say(warning)
    if overlays:
        print(f"Overlays are in {overlays}.")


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
