"""From a torch module to its ONNX graph, which refers to a bundle's weights where they lie and holds no copy."""

import io
import json
import sys
import threading
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from fedsmear.files import write_atomically
from fedsmear.models.graph import Graph

if TYPE_CHECKING:
    from onnx import ModelProto

Axes = Mapping[str, Mapping[int, str]]  # for the input and then each output, by name: the axes whose length is free
OPSET = 18
TOLERANCE = 1e-4
KNOWN = ("fedsmear", "torch", "torchvision", "timm", "ultralytics")  # their networks branch on shapes, not on values
_exporter = threading.Lock()  # it has one state for the whole process


class Untraceable(Exception):
    """A module has no graph that computes what it does."""


def trace(module: nn.Module, example: np.ndarray, axes: Axes, with_weights: bool) -> "ModelProto":
    """The graph of a module on the CPU. Unless it is `with_weights`, these are further inputs.

    TorchScript's exporter takes hundredths of a second where torch.export's takes many seconds.
    """
    import onnx  # slow, and a lab that only trains never needs it

    first, *outputs = axes
    with (
        _exporter,
        warnings.catch_warnings(record=True, action="always") as caught,
        # The exporter always turns its log on, and would print the whole graph when it fails.
        module.register_forward_pre_hook(lambda *_: torch._C._jit_set_onnx_log_enabled(False)),
    ):
        try:
            torch.onnx.export(
                module.eval(),
                (torch.tensor(example),),
                file := io.BytesIO(),  # type: ignore[arg-type]
                dynamo=False,
                opset_version=OPSET,
                input_names=[first],
                output_names=outputs,
                dynamic_axes=axes,
                export_params=with_weights,
                do_constant_folding=with_weights,
                keep_initializers_as_inputs=not with_weights,  # which also stops it from merging equal weights
            )
        except Exception as error:
            raise Untraceable("torch cannot trace it") from error
    if any(map(_fixes_a_value, caught)):
        raise Untraceable("its Python code reads a tensor's values")
    return onnx.load_from_string(file.getvalue())


def _fixes_a_value(warning: warnings.WarningMessage) -> bool:
    """Whether a user's code took a value out of a tensor. The graph would keep the example's for all images."""
    folders = [folder for name in KNOWN for folder in getattr(sys.modules.get(name), "__path__", ())]
    file, text = Path(warning.filename), str(warning.message)
    by_numpy = file.name == "_tensor.py" and "NumPy" in text  # `np.mean(tensor)` is blamed on `Tensor.__array__`
    return text.startswith("Converting a tensor") and (by_numpy or not any(map(file.is_relative_to, folders)))


def write_graph(
    file: Path, module: nn.Module, saved: Mapping[str, nn.Module], axes: Axes, examples: Sequence[np.ndarray]
) -> list[str]:
    """Writes a module's graph, and returns the names of the files beside it that it takes its weights from.

    `saved` are the parts of the module that have weights, by the name of their safetensors file. It is traced on the
    first of the `examples`, and must then agree with the module on the others, which should be of other sizes.
    """
    model = trace(module, examples[0], axes, with_weights=False)
    prefixes = {part: name and f"{name}." for name, part in module.named_modules()}
    files = [name for name, part in saved.items() if _refer(model, prefixes[part], file.with_name(name))]
    content = model.SerializeToString()
    try:
        graph = Graph(content, map(file.with_name, files))
        with torch.no_grad():
            pairs = [
                pair for each in examples[1:] for pair in zip(graph(each), module(torch.tensor(each)), strict=True)
            ]
        agrees = all(_agree(own, expected.numpy()) for own, expected in pairs)
    except Exception as error:
        raise Untraceable("ONNX Runtime cannot run it") from error
    if not agrees:
        raise Untraceable("its graph gives other answers than it does")
    write_atomically(file, content)
    return files


def copy_graph(file: Path, copy: Path, weights: str) -> None:
    """Writes a graph again, for another safetensors file of the same module. That is much quicker than tracing."""
    import onnx

    model = onnx.load_from_string(file.read_bytes())
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = weights if entry.key == "location" else entry.value
    write_atomically(copy, model.SerializeToString())


def _refer(model: "ModelProto", prefix: str, file: Path) -> bool:
    """Turns the inputs that stand for a safetensors file's tensors into references to them, and says if any did."""
    with file.open("rb") as stream:
        tensors = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    weights = [each for each in model.graph.input[1:] if each.name.startswith(prefix)]
    for weight in weights:
        stored = tensors[weight.name.removeprefix(prefix)]
        first, last = stored["data_offsets"]
        tensor = model.graph.initializer.add(name=weight.name, dims=stored["shape"])
        tensor.data_type, tensor.data_location = weight.type.tensor_type.elem_type, tensor.EXTERNAL
        for key, value in {"location": file.name, "offset": start + first, "length": last - first}.items():
            tensor.external_data.add(key=key, value=str(value))
        model.graph.input.remove(weight)
    return bool(weights)


def _agree(own: np.ndarray, expected: np.ndarray) -> bool:
    """Most rows must: rounding can take one across a tree's threshold."""
    if own.shape != expected.shape or not np.isfinite(expected).all():
        return False
    close = np.isclose(own, expected, rtol=TOLERANCE, atol=TOLERANCE).reshape(len(own), -1).all(axis=1)
    return bool(close.mean() > 0.5)
