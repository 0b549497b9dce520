"""`predict`, `evaluate` and `export`."""

import json
from argparse import Namespace
from pathlib import Path

import fedsmear
from fedsmear.inference.predict import predict_to_file
from fedsmear.progress import say
from fedsmear.report.task_report import report_for


def predict(arguments: Namespace) -> None:
    """Writes predictions as CSV, and sums them up."""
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
    """Prints a saved model's scores, in words or as JSON."""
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
    no_ids = " (no patient ids: intervals treat images as independent)"
    whose = f" of {scores['patients']:,} patients" if scores["patients"] else no_ids
    print(*report_for(scores).evaluation_lines(scores, whose), sep="\n")


def export(arguments: Namespace) -> None:
    """Writes a classifier as ONNX."""
    gap = fedsmear.export(arguments.model, arguments.out)
    print(f"Wrote model.onnx and model-card.html into {arguments.out}. It agrees with `predict` to {gap:.0e}.")
