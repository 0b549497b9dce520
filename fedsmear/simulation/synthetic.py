"""Drawn red cells, for the demo and tests. They say nothing about real smears."""

from pathlib import Path

import numpy as np
from PIL import Image

from fedsmear.data.listing import SYNTHETIC_MARKER
from fedsmear.folders import check_unused
from fedsmear.seeds import stream

STAINS = np.array([[215, 145, 140], [175, 160, 200], [200, 165, 130], [165, 170, 175], [205, 125, 160]])
CHROMATIN = np.array([0.75, 0.3, 0.65])  # the share of red, green and blue that a parasite lets through
PITCH = 64  # pixels from cell to cell in a field
SYNTHETIC_NOTE = "These images are synthetic. fedsmear drew them; no patient is real.\n"


def draw_cell(stain: np.ndarray, infected: bool, size: int, rng: np.random.Generator) -> np.ndarray:
    """One cell on black, as uint8 (size, size, 3). An infected one has a ring of chromatin."""
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    radius, angle = np.hypot(x, y), np.arctan2(y, x)
    spec = 0.88 + 0.06 * np.sin(rng.integers(2, 5) * angle + rng.uniform(0, 2 * np.pi))
    pixels = stain * (1 + rng.uniform(0, 0.12) * np.exp(-8 * radius**2))[..., None]

    def distance_from_a_spot() -> np.ndarray:
        return np.hypot(x - rng.uniform(-0.45, 0.45), y - rng.uniform(-0.45, 0.45))[..., None]

    if rng.random() < 0.3:  # dust, which darkens all colours alike
        pixels = pixels * (1 - rng.uniform(0.1, 0.3) * np.exp(-((distance_from_a_spot() / 0.1) ** 2)))
    if infected:
        ring = np.exp(-(((distance_from_a_spot() - rng.uniform(0.05, 0.2)) / 0.06) ** 2))
        pixels = pixels * CHROMATIN ** (rng.uniform(0.1, 1) * ring)
    pixels = pixels + rng.normal(0, 3, pixels.shape)
    return (pixels * (radius < spec)[..., None]).clip(0, 255).astype(np.uint8)


def write_smears(folder: Path, patients: int = 60, cells: int = 24, size: int = 48, seed: int = 0) -> int:
    """Writes cells into class folders, with NIH-style names. Returns the number of images."""
    check_unused(folder)
    for label in ("Parasitized", "Uninfected"):
        (folder / label).mkdir(parents=True)
    (folder / SYNTHETIC_MARKER).write_text(SYNTHETIC_NOTE)
    for patient in range(patients):
        rng = stream(seed, "patient", patient)
        stain = STAINS[patient % len(STAINS)] + rng.normal(0, 4, 3)
        prevalence = rng.uniform(0.2, 0.8)
        for cell in range(cells):
            infected = bool(rng.random() < prevalence)
            file = folder / ("Parasitized" if infected else "Uninfected") / f"C{patient}_synthetic_cell_{cell}.png"
            Image.fromarray(draw_cell(stain, infected, size, rng)).save(file)
    return patients * cells


def draw_field(stain: np.ndarray, across: int, down: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Cells on a jittered grid, and their boxes: four corners, then 1 for an infected one."""
    pixels = np.clip(stain * 1.25 + rng.normal(0, 3, (down * PITCH, across * PITCH, 3)), 0, 255).astype(np.uint8)
    boxes = []
    for row, column in np.argwhere(rng.random((down, across)) < 0.8):
        size, infected = int(rng.integers(44, 58)), bool(rng.random() < 0.2)
        left, top = np.array([column, row]) * PITCH + rng.integers(PITCH - size, size=2)
        cell = draw_cell(stain * (CHROMATIN**0.3 if infected else 1), infected, size, rng)
        np.copyto(pixels[top : top + size, left : left + size], cell, where=cell.any(axis=2, keepdims=True))
        boxes.append([left, top, left + size, top + size, infected])
    return pixels, np.reshape(boxes, (-1, 5))


def write_fields(folder: Path, patients: int = 60, fields: int = 2, across: int = 5, seed: int = 0) -> int:
    """Writes fields with YOLO labels, and returns how many. The patient is the `P` and number that begin a name."""
    check_unused(folder)
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True)
    (folder / SYNTHETIC_MARKER).write_text(SYNTHETIC_NOTE)
    (folder / "data.yaml").write_text("names: [red blood cell, infected]\n")
    for patient in range(patients):
        rng = stream(seed, "fields", patient)
        for field in range(fields):
            pixels, boxes = draw_field(STAINS[patient % len(STAINS)], across, across - 1, rng)
            Image.fromarray(pixels).save(folder / f"images/P{patient}_{field}.png")
            starts, ends = boxes[:, :2] / pixels.shape[1::-1], boxes[:, 2:4] / pixels.shape[1::-1]
            rows = np.column_stack([boxes[:, 4], (starts + ends) / 2, ends - starts])
            np.savetxt(folder / f"labels/P{patient}_{field}.txt", rows, "%d %.6f %.6f %.6f %.6f")
    return patients * fields
