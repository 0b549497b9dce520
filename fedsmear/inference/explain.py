"""Images beside their Grad-CAM overlays."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from PIL import Image

from fedsmear.data.image_files import open_upright
from fedsmear.data.images import crop_to_cell, decode
from fedsmear.inference.grad_cam import heat_map
from fedsmear.models.bundle import Bundle
from fedsmear.progress import progress_bar

SHOWN_SIDE = (256, 1024)


def write_overlays(bundle: Bundle, paths: Sequence[Path], decided: np.ndarray, folder: Path) -> None:
    """Writes each image beside its overlay. The number in a file's name is its row among the predictions."""
    folder.mkdir(parents=True, exist_ok=True)
    with progress_bar("Explaining", len(paths), "images") as bar:
        for row, (path, label) in enumerate(zip(paths, decided, strict=True), start=1):
            pixels = decode(path, bundle.image).pixels
            # With two classes, show the evidence for disease, as faint as the model finds it.
            target = int(label) if bundle.positive is None else bundle.positive
            heat = heat_map(bundle.model, pixels, target) * bundle.predict(pixels[None])[0, target]
            image = open_upright(path, bundle.image)
            seen = crop_to_cell(image) if bundle.image.crop else image  # the map is of this part alone
            _beside_overlay(seen, heat).save(folder / f"{row:05}-{path.stem[:100]}.png")
            bar.update()


def _beside_overlay(image: Image.Image, heat: np.ndarray) -> Image.Image:
    scale = np.clip(max(image.size), *SHOWN_SIDE) / max(image.size)
    image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    heat = np.asarray(Image.fromarray(heat.astype(np.float32)).resize(image.size)).clip(0, 1)
    opacity = 0.65 * heat[..., None] ** 2
    overlay = np.asarray(image) * (1 - opacity) + 255 * colormaps["viridis"](heat)[..., :3] * opacity
    return Image.fromarray(np.hstack([np.asarray(image), overlay.astype(np.uint8)]))
