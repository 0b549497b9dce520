"""`fedsmear export`: the fused classifier as ONNX, with a model card."""

import contextlib
import io
import json
import logging
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from fedsmear.data.imageset import in_batches
from fedsmear.data.splits import note_seen
from fedsmear.errors import UserError
from fedsmear.files import write_atomically
from fedsmear.folders import check_unused, filling
from fedsmear.inference.int8 import STATEMENT, compared, quantised, sample_of
from fedsmear.inference.predict import decoded_images, sources_of
from fedsmear.inference.predictor import load_predictor
from fedsmear.models.bundle import Bundle, Traced, made_up_images
from fedsmear.models.classifier import GRAPH
from fedsmear.models.graph import Graph
from fedsmear.models.manifest import GRAPHS, INT8, MANIFEST, write_manifest
from fedsmear.models.tracing import TOLERANCE, trace
from fedsmear.plugins import require
from fedsmear.report.page import write_page
from fedsmear.report.publish import read_results
from fedsmear.report.task_report import report_for

CHECKED_IMAGES = 16


def export(
    model: str | Path, out: str | Path, module: Any = None, int8: Any = None, patient_pattern: str | None = None
) -> float:
    """Writes a run's or a bundle's ONNX graph and card. Returns its largest gap from `predict` on made-up images.

    With `int8`, which are images as `predict` takes them, the graph is quantised on some of those and checked on
    others, whose largest gap is then returned. `patient_pattern` keeps a patient on one side. `predict` takes that
    `out` as a model.
    """
    folder, out = Path(model) / "model" if (Path(model) / "run.json").exists() else Path(model), Path(out)
    check_unused(out)
    if patient_pattern is not None and int8 is None:
        raise UserError("--patient-pattern is for the images of --int8. Give those, or drop it.")
    bundle, checks = _classifier(folder, module), None
    if int8 is None:
        graph, gap = _checked(replace(bundle, usual=None))
    else:
        sample = sample_of(sources_of([int8], bundle.image), bundle, patient_pattern)
        graph = quantised(exact := _checked(bundle)[0], sample.measured)
        gap = float((checks := compared(bundle, exact, graph, sample))["largest_gap"])
        statement = STATEMENT + bundle.privacy["statement"]
        bundle = replace(bundle, privacy={"differential_privacy": False, "statement": statement})
    scored = (folder.parent / "metrics.json").exists() and not bundle.adapted  # a run's scores are not of that one
    results = read_results(folder.parent) if scored else None
    cautions = report_for(results).cautions(results) if results else []
    with filling(out, last=MANIFEST if checks else GRAPH) as draft:
        write_atomically(draft / GRAPH, graph.SerializeToString())
        facts = {"bundle": bundle, "results": results, "cautions": cautions, "gap": gap, "int8": checks}
        write_page(draft / "model-card.html", "card.html", facts)
        if checks:
            write_manifest(draft, bundle.facts() | {GRAPHS: {GRAPH: []}, INT8: checks}, (), ordinary=False)
            note_seen(out, draft / MANIFEST, folder, [])
    return gap


def features_for(model: str | Path, backbone: str, *images: Any, module: Any = None) -> np.ndarray:
    """The features (images, features) that the heads on one backbone see, before their scaler."""
    bundle = _classifier(model, module)
    networks = {member.name: member.network for member in bundle.model.backbones}
    if backbone not in networks:
        raise UserError(f"This model has no backbone {backbone}. It has {', '.join(networks)}.")
    pixels = (each.pixels for each in decoded_images(images, bundle.image))
    return np.concatenate([networks[backbone].embed(batch) for batch in in_batches(pixels, bundle.image.size)])


def _classifier(folder: str | Path, module: Any) -> Bundle:
    return load_predictor(folder, "cpu", module).exportable()


def _checked(bundle: Bundle) -> tuple[onnx.ModelProto, float]:
    """A graph that holds its own weights, and its largest gap from the model on made-up images."""
    module, pixels = Traced(bundle), made_up_images(CHECKED_IMAGES, bundle.image.size)
    expected = bundle.predict(pixels)

    def gap_of(graph: onnx.ModelProto) -> float:
        return float(np.abs(Graph(graph.SerializeToString())(pixels)[0] - expected).max())

    try:
        gap = gap_of(graph := trace(module, pixels[:2], module.axes, with_weights=True))
    except Exception:
        gap = np.inf
    if gap > TOLERANCE:
        gap = gap_of(graph := _by_torch_export(module, pixels[:2]))
    if gap > TOLERANCE:
        raise UserError(f"The ONNX graph differs from the model by {gap:.1e}, so nothing was written.")
    facts = {"classes": bundle.classes, "positive": bundle.positive_name, "threshold": bundle.threshold}
    graph.metadata_props.add(key="fedsmear", value=json.dumps(facts | {"preprocessing": bundle.image.model_dump()}))
    return graph, gap


def _by_torch_export(module: Traced, example: np.ndarray) -> onnx.ModelProto:
    """Many times slower than tracing, but it knows more operators and follows what a module asks about shapes."""
    require("export", "onnxscript")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    first, *outputs = module.axes
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        try:
            program: Any = torch.onnx.export(
                module.eval(),
                (torch.tensor(example),),
                input_names=[first],
                output_names=outputs,
                dynamic_shapes=(module.axes[first],),
            )
        except torch.onnx.OnnxExporterError as error:
            raise UserError("torch cannot turn one of this model's backbones into ONNX.") from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model_proto
