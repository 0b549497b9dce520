"""Grad-CAM (Selvaraju et al. 2017): where in an image the model found its evidence."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image
from torch.nn import functional

from fedsmear.data.images import decode, open_upright
from fedsmear.heads.fitted import Fitted
from fedsmear.models.bundle import Bundle
from fedsmear.models.members import Backbone, Blend, Head
from fedsmear.models.network import Network
from fedsmear.progress import progress_bar

SHOWN_SIDE = (256, 1024)


def heat_map(member: Blend | Backbone | Head, pixels: np.ndarray, target: int) -> np.ndarray:
    """From 0 to 1, at the size of `pixels`. A blend mixes its members' maps by their weights."""
    if isinstance(member, Blend):
        parts = zip(member.weights, member.members, strict=True)
        return np.sum([weight * heat_map(part, pixels, target) for weight, part in parts if weight], axis=0)
    network = (member.backbone if isinstance(member, Head) else member).network
    features, pooled = _map_and_pooled(network, pixels)
    if isinstance(member, Head):
        evidence = pooled[0] @ pooled.new_tensor(_slope(member.fitted, pooled.detach().cpu().numpy(), target))
    else:
        logits = network.head(pooled)[0]
        evidence = logits[target] - logits.mean()
    (gradient,) = torch.autograd.grad(evidence, features)
    if features.ndim == 3:  # a transformer's patches, in reading order
        side = int(features.shape[1] ** 0.5)
        features, gradient = (part[:, -side * side :].mT.unflatten(2, (side, side)) for part in (features, gradient))
    elif getattr(network.backbone, "output_fmt", "") == "NHWC" and not network.architecture.stride:
        features, gradient = features.permute(0, 3, 1, 2), gradient.permute(0, 3, 1, 2)
    heat = (features.detach() * gradient.mean((2, 3), keepdim=True)).sum(1, keepdim=True)
    # Channels of a cut backbone are not zero at rest, so the map's floor is its minimum rather than zero.
    heat = functional.interpolate(heat - heat.min(), pixels.shape[:2], mode="bilinear")[0, 0]
    return (heat / heat.max().clamp(min=1e-12)).cpu().numpy()


def _slope(fitted: Fitted, features: np.ndarray, target: int) -> np.ndarray:
    """Trees have no gradient, so each input is moved by its typical size either way."""
    inputs = fitted.scaler(features)
    steps = np.eye(inputs.shape[1], dtype=np.float32) * inputs.std()
    up, down = (np.log(fitted.model.probabilities(inputs + sign * steps) + 1e-12) for sign in (1, -1))
    return fitted.scaler.pull_back((up - down)[:, target] - (up - down).mean(axis=1))


def _map_and_pooled(network: Network, pixels: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    # A transformer's head may read only its class token, so its map is what enters the last block.
    entering: list[torch.Tensor] = []
    blocks = getattr(network.backbone, "blocks", [])
    hooks = [block.register_forward_pre_hook(lambda _, inputs: entering.append(inputs[0])) for block in blocks[-1:]]
    try:
        features = network.feature_map(network.eval().standardise(pixels[None]))
    finally:
        for hook in hooks:
            hook.remove()
    return entering[0] if features.ndim == 3 and entering else features, network.norm(network.pool(features))


def write_overlays(bundle: Bundle, paths: Sequence[Path], decided: np.ndarray, folder: Path) -> None:
    """Each image beside its overlay. The number in a file's name is its row among the predictions."""
    folder.mkdir(parents=True, exist_ok=True)
    with progress_bar("Explaining", len(paths), "images") as bar:
        for row, (path, label) in enumerate(zip(paths, decided, strict=True), start=1):
            pixels = decode(path, bundle.image).pixels
            # With two classes, show the evidence for disease, as faint as the model finds it.
            target = int(label) if bundle.positive is None else bundle.positive
            heat = heat_map(bundle.model, pixels, target) * bundle.model.predict(pixels[None])[0, target]
            _beside_overlay(open_upright(path, bundle.image), heat).save(folder / f"{row:05}-{path.stem[:100]}.png")
            bar.update()


def _beside_overlay(image: Image.Image, heat: np.ndarray) -> Image.Image:
    scale = np.clip(max(image.size), *SHOWN_SIDE) / max(image.size)
    image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    heat = np.asarray(Image.fromarray(heat.astype(np.float32)).resize(image.size)).clip(0, 1)
    opacity = 0.65 * heat[..., None] ** 2
    overlay = np.asarray(image) * (1 - opacity) + 255 * colormaps["viridis"](heat)[..., :3] * opacity
    return Image.fromarray(np.hstack([np.asarray(image), overlay.astype(np.uint8)]))
