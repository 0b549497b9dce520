"""`fedsmear convert`: a bundle of an earlier release, written again with its ONNX graph."""

from pathlib import Path
from typing import Any

from fedsmear.data.splits import note_seen
from fedsmear.errors import UserError
from fedsmear.folders import check_unused, filling
from fedsmear.inference.predictor import load_predictor
from fedsmear.models.manifest import GRAPHS, MANIFEST, opened_manifest


def convert(model: str | Path, out: str | Path, module: Any = None) -> Path | None:
    """Writes to the new `out` a copy of a model that has its ONNX graph, and so predicts without torch.

    Returns:
        The list of the patients whom the model has seen, which lies beside `out`, if they are known.
    """
    model, out = Path(model), Path(out)
    check_unused(out)
    if out.resolve().is_relative_to(model.resolve()):
        raise UserError(f"{out} would lie inside the model. Name a folder elsewhere.")
    bundle = load_predictor(model, "cpu", module).bundle
    with filling(out, last=MANIFEST) as draft:
        bundle.save(draft)
        with opened_manifest(draft, verify=False) as manifest:
            if GRAPHS not in manifest:
                raise UserError(f"{model} can have no ONNX graph, so nothing was written. It predicts as it is.")
        return note_seen(out, draft / MANIFEST, model, [])
