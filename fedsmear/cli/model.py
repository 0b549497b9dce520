"""`predict`, `evaluate`, `adapt`, `calibrate`, `convert` and `export`."""

import json
from argparse import Namespace
from pathlib import Path

import fedsmear
from fedsmear.errors import some
from fedsmear.inference.predict import predict_to_file
from fedsmear.models.manifest import INT8, opened_manifest
from fedsmear.progress import say
from fedsmear.report.patients import detection_limit, patient_lines
from fedsmear.report.task_report import report_for
from fedsmear.report.wording import int8_line


def predict(arguments: Namespace) -> None:
    """Writes predictions as CSV, and sums them up."""
    out: Path = arguments.out
    overlays = out.with_name(f"{out.stem}-explained") if arguments.explain == "" else arguments.explain
    names = (
        "force",
        "pages",
        "device",
        "min_score",
        "patient_pattern",
        "microns_per_pixel",
        "white_cells",
        "classifier",
        "as_patient",
    )
    options = {name: getattr(arguments, name) for name in names}
    found = predict_to_file(arguments.model, arguments.images, out, explain=overlays, **options)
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
    for line in patient_lines(None, scores.get("patient_test"), "patients" if scores["patients"] else "fields"):
        print(line)


def adapt(arguments: Namespace) -> None:
    """Fits a classifier to a lab's images, and says what it was fitted to, or why it was not."""
    done = fedsmear.adapt(arguments.model, *arguments.overrides, out=arguments.out, unlabelled=arguments.unlabelled)
    counts = ((done.labelled, "labelled"), (done.unlabelled, "unlabelled"))
    used = " and ".join(f"{count:,} {kind}" for count, kind in counts if count)
    used += f" images{f' of the {done.found:,} found' * (done.found > done.labelled + done.unlabelled)}"
    if done.changed:
        print(f"Wrote {done.out}, fitted to {used}. No privacy bound covers those, so take care in sharing it.")
    else:
        print(f"Wrote {done.out}, which predicts as {arguments.model} does.")
        print(f"It was not fitted to the {used}: {done.declined}.")
    if done.labelled:
        print("The labels are from class folders or a manifest; --unlabelled ignores them.")
    if done.unread_folders:
        print(
            f"No class is called {some(done.unread_folders, 3)}. If folders are classes, say which in data.class_map."
        )
    if done.changed and done.threshold is not None:
        print(f"The threshold stays {done.threshold:.3g}, but its sensitivity is no longer known. Run `evaluate`.")
    if done.changed:
        print("Its error rates have changed, so it has no rule for patients until you run `fedsmear calibrate`.")
    if done.seen_list:
        print(f"`evaluate` leaves out what is listed in {done.seen_list.name}, beside it. Keep that file at your lab.")


def calibrate(arguments: Namespace) -> None:
    """Gives a model a rule for patients from a lab's own, and says what it can detect."""
    options = {"out": arguments.out, "include_seen": arguments.include_seen}
    done = fedsmear.calibrate(arguments.model, arguments.source, *arguments.overrides, **options)
    whose = f"of {done['patients']:,} patients" if done["patients"] else "without patient ids"
    print(f"Wrote {arguments.out}, with a rule from {done['images']:,} images {whose}.", detection_limit(done))
    print("No privacy bound covers those. Test the rule on other patients, with `evaluate`.")
    print(f"That leaves out what is listed in {done['seen_list'].name}, beside the model. Keep that file at your lab.")


def convert(arguments: Namespace) -> None:
    """Gives an earlier release's model its graph."""
    seen_list = fedsmear.convert(arguments.model, arguments.out)
    print(f"Wrote {arguments.out}, which predicts as {arguments.model} does, and needs no torch for it.")
    if seen_list:
        print(f"`evaluate` leaves out what is listed in {seen_list.name}, beside it. Keep that file at your lab.")


def export(arguments: Namespace) -> None:
    """Writes a classifier as ONNX."""
    out: Path = arguments.out
    gap = fedsmear.export(arguments.model, out, int8=arguments.int8, patient_pattern=arguments.patient_pattern)
    if not arguments.int8:
        print(f"Wrote model.onnx and model-card.html into {out}. It agrees with `predict` to {gap:.0e}.")
        return
    with opened_manifest(out, verify=False) as manifest:
        print(f"Wrote an int8 model.onnx and model-card.html into {out}, which `predict` takes as a model.")
        print(int8_line(manifest[INT8]))
