"""Finding a network's weights in a file that someone else's training script saved."""

import argparse
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

Tensors = dict[str, torch.Tensor]
AVERAGED = re.compile(r"(^|[._])ema[._]")


def read_checkpoint(file: Path) -> Any:
    """No code in the file runs."""
    if file.suffix.lower() == ".safetensors":
        return safetensors.torch.load_file(file)
    with torch.serialization.safe_globals([argparse.Namespace]):  # timm's own script saves its arguments
        return torch.load(file, map_location="cpu", weights_only=True)


def weights_in(checkpoint: Mapping[Any, Any], names: Collection[str]) -> Tensors | None:
    """The part that has most of `names`, under any keys and prefixes, which are dropped. None if none has half.

    Of equal parts, a moving average is taken, as timm takes it, and otherwise the first.
    """
    flat, wanted = _flattened(checkpoint, ""), set(names)
    starts = ((key, start.end()) for key in flat for start in re.finditer(r"^|\.", key))
    votes = Counter(key[:start] for key, start in starts if key[start:] in wanted)
    prefix = max(votes, key=lambda own: (votes[own], bool(AVERAGED.search(own))), default="")
    if 2 * votes[prefix] < len(wanted):
        return None
    return {key.removeprefix(prefix): value for key, value in flat.items() if key.startswith(prefix)}


def _flattened(tree: Mapping[Any, Any], prefix: str) -> Tensors:
    flat = {}
    for key, value in tree.items():
        if isinstance(value, torch.Tensor):
            flat[f"{prefix}{key}"] = value
        elif isinstance(value, Mapping):
            flat |= _flattened(value, f"{prefix}{key}.")
    return flat
