"""A classifier's graph in 8-bit integers: its ranges are measured on some images, and it is checked on others."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx

from fedsmear.configs.data import DataSettings
from fedsmear.configs.validation import validated
from fedsmear.data.inventory import take_inventory
from fedsmear.data.listing import identify_patients, join_spellings
from fedsmear.errors import UserError
from fedsmear.fusion.calibration import decide
from fedsmear.inference.predict import images_in
from fedsmear.models.classifier import Classifier, GraphBundle
from fedsmear.models.graph import Graph

MOST_OPENED, MOST_MEASURED, MOST_CHECKED, FEWEST_CHECKED = 800, 128, 500, 50  # images
MEASURED_SHARE = 0.25  # of the patients
FEWEST_CHANNELS = 8  # a first or a depthwise convolution has fewer, gains nothing and loses much
MOST_CHANGED, MOST_MARKS_CHANGED = 0.02, 0.05  # of the held-out images' labels, and of their marks as unfamiliar
MOST_CHANGED_IN_A_CLASS = 0.05  # and one more, so that a rare class cannot be lost in the total
MOST_MEAN_GAP = 0.02  # between probabilities
STATEMENT = (
    "The ranges of its 8-bit values were measured on one lab's own images without differential privacy, so nothing "
    "bounds what they may reveal about those. The model that it was made from says: "
)


@dataclass(frozen=True)
class Sample:
    """Pixels to measure ranges on, and others to check on."""

    measured: np.ndarray
    held_out: np.ndarray
    by_patient: bool


def sample_of(sources: Sequence[Path], bundle: Classifier[Any], patient_pattern: str | None) -> Sample:
    """Some of the distinct images, split so that no patient has images on both sides."""
    data = validated(DataSettings, {"patient_pattern": patient_pattern})
    listed = {each.path: each for source in sources for each in images_in(source, data)}
    records, _ = join_spellings(identify_patients(list(listed.values()), data.patient_pattern, False))
    rng, pixels = np.random.default_rng(0), list[np.ndarray]()
    drawn = [records[place] for place in rng.permutation(len(records))[:MOST_OPENED]]
    inventory = take_inventory(drawn, bundle.image, pixels.append)
    groups = rng.permutation(np.unique(inventory.groups))
    measured = np.isin(inventory.groups, groups[: max(1, int(MEASURED_SHARE * len(groups)))])
    if (held_out := int((~measured).sum())) < FEWEST_CHECKED:
        whose = " of other patients" * inventory.has_patients
        raise UserError(
            f"int8 is fitted on a quarter of the {'patients' if inventory.has_patients else 'images'}, and must be "
            f"checked on {FEWEST_CHECKED} images{whose}. These leave {held_out}. Give more."
        )
    images = np.stack(pixels)
    return Sample(images[measured][:MOST_MEASURED], images[~measured][:MOST_CHECKED], inventory.has_patients)


def quantised(graph: onnx.ModelProto, pixels: np.ndarray) -> onnx.ModelProto:
    """The graph with its networks' wide layers in int8. Preprocessing, heads and all else stay in float32."""
    from onnxruntime import quantization

    shapes = {each.name: each.dims for each in graph.graph.initializer}
    layers = [each for each in graph.graph.node if each.op_type in ("Conv", "MatMul", "Gemm")]
    wide = [each for each in layers if min(shapes.get(each.input[1], [0])[:2]) >= FEWEST_CHANNELS]
    if not wide:
        raise UserError("This model has no layer that is wide enough to gain from int8. Export it without --int8.")
    # A ReLU is absorbed by the layer before it, which then spends no levels on what is negative.
    outputs = {each.output[0] for each in wide if each.op_type == "Conv"}
    wide += [each for each in graph.graph.node if each.op_type == "Relu" and each.input[0] in outputs]
    feeds = ({graph.graph.input[0].name: image[None]} for image in pixels)
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)  # its advice goes to the root logger
    try:
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(graph, file := Path(folder, "model.onnx"))
            quantization.quantize_static(
                file,
                file,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                op_types_to_quantize=sorted({each.op_type for each in wide}),
                nodes_to_quantize=[each.name for each in wide],
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                reduce_range=True,  # or sums would saturate on the cheap x86 processors that lack VNNI
                extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
            )
            return onnx.load(file)
    finally:
        logging.disable(before)


def compared(bundle: Classifier[Any], exact: onnx.ModelProto, rough: onnx.ModelProto, sample: Sample) -> dict[str, Any]:
    """How two of a bundle's graphs differ on the held-out images. It raises if that is too much."""
    (given, called, marked), (own, own_called, own_marked) = (_answers(bundle, each, sample) for each in (exact, rough))
    images, gaps, changed = len(given), np.abs(own - given).max(axis=1), own_called != called
    labels, marks = int(changed.sum()), int((own_marked != marked).sum())
    faults = [f"changes {labels:,} labels"] * (labels > MOST_CHANGED * images)
    for label, name in enumerate(bundle.classes):
        if (lost := changed[called == label].sum()) > 1 + MOST_CHANGED_IN_A_CLASS * (among := (called == label).sum()):
            faults.append(f"changes the label of {lost:,} of the {among:,} that are called {name}")
    faults += [f"moves a probability by {gaps.mean():.3f} on average"] * bool(gaps.mean() > MOST_MEAN_GAP)
    faults += [f"changes whether {marks:,} are unfamiliar"] * (marks > MOST_MARKS_CHANGED * images)
    if faults:
        raise UserError(
            f"On {images:,} held-out images int8 {faults[0]}, which is too much, so nothing was written. "
            "Export this model without --int8."
        )
    counts = {"measured": len(sample.measured), "held_out": images, "labels_changed": labels, "marks_changed": marks}
    return counts | {"by_patient": sample.by_patient, "mean_gap": gaps.mean(), "largest_gap": gaps.max()}


def _answers(bundle: Classifier[Any], graph: onnx.ModelProto, sample: Sample) -> tuple[np.ndarray, ...]:
    """The held-out images' probabilities, labels and marks."""
    runner = GraphBundle.of(bundle.facts(), Graph(graph.SerializeToString()), None)
    probabilities, marks, _ = runner.judge([sample.held_out])
    labels = decide(probabilities, bundle.positive, bundle.threshold)
    return probabilities, labels, np.zeros(len(labels), bool) if marks is None else marks
