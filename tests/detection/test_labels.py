import json
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fedsmear
from fedsmear.configs.schema import AugmentSettings, DataSettings, ImageSettings
from fedsmear.data.boxes.listing import box_classes, list_fields
from fedsmear.data.cache import PixelCache
from fedsmear.data.crops import Cropper
from fedsmear.data.imageset import ImageSet
from fedsmear.data.inventory import take_inventory
from fedsmear.simulation.world import survey
from tests.helpers import SHARED_DATA, files_in, write_images

# On images of 20 pixels: one box within, one over the edge and one empty.
BOXES = [("cell", 2, 4, 10, 8), ("ring", 15, 10, 25, 20), ("cell", 5, 5, 5, 9)]
EXPECTED = [[[2, 4, 10, 8, 0], [15, 10, 20, 20, 1]], []]
IMAGES = ["set/images/a.jpg", "set/images/empty.PNG"]


def voc(tag="name"):
    things = "".join(
        f"<object><{tag}>{name}</{tag}><bndbox>\n<xmin>{a}.0</xmin><ymin>{b}</ymin><xmax>{c}</xmax><ymax>{d}</ymax>"
        "</bndbox></object>\n"
        for name, a, b, c, d in BOXES
    )
    return {"Annotations/A.XML": f"<annotation>\n{things}</annotation>"}


def yolo(separator=" "):
    rows = [(int(name == "ring"), (a + c) / 40, (b + d) / 40, (c - a) / 20, (d - b) / 20) for name, a, b, c, d in BOXES]
    return {
        "set/labels/a.txt": "\ufeff" + "\r\n\r\n".join(separator.join(map(str, row)) for row in rows),
        "data.yaml": "train: ../elsewhere\nnames: [cell, ring]\ndownload: raise SystemExit",
        "README.roboflow.txt": "Exported with 2 images.",
    }


def coco():
    tree = {
        "images": [
            {"id": 7, "file_name": "images\\a.jpg", "width": 20, "height": 20},
            {"id": 8, "file_name": "empty.PNG"},
        ],
        "categories": [{"id": "cell", "name": "cell"}, {"id": "ring", "name": "ring"}, {"id": 0, "name": "unused"}],
        "annotations": [
            {"image_id": 7, "category_id": name, "bbox": [a, b, c - a, d - b]} for name, a, b, c, d in BOXES
        ],
    }
    return {"set/_annotations.coco.json": json.dumps(tree, indent=1)}


def iml():
    things = [
        {"type": name, "bbox": {"x": f"{a}", "y": f"{b}", "w": f"{c - a}", "h": f"{d - b}"}}
        for name, a, b, c, d in BOXES
    ]
    tree = [{"image_name": "a.jpg", "objects": things}, {"image_name": "empty.PNG", "objects": []}]
    return {"annotations.json": json.dumps(tree, indent=1)}


def write(root, files, images=IMAGES):
    write_images(root, images)
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    return root


def read(root, **settings):
    records = list_fields(DataSettings(root=root, **settings)).records
    return take_inventory(records, ImageSettings(scale=1)), box_classes(records)


@pytest.mark.parametrize(
    "files",
    [
        voc(),
        voc("label"),
        yolo(),
        yolo("\t"),
        yolo(","),
        yolo() | {"data.yaml": "", "classes.txt": "cell\nring\n"},
        coco(),
        iml(),
    ],
)
def test_every_format_gives_the_same_boxes_and_changes_no_file(files, tmp_path):
    before = files_in(write(tmp_path, files))
    inventory, classes = read(tmp_path)
    assert classes == ("cell", "infected" if "annotations.json" in files else "ring")
    assert [each.boxes(classes).round(6).tolist() for each in inventory.placed] == EXPECTED
    assert (inventory.box_flaws()["clipped"], inventory.box_flaws()["dropped"]) == (1, 1)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    ("files", "old", "new", "message"),
    [
        (voc(), "<xmin>15.0", "<xmin>wide", r"A.XML, line 5: xmin is 'wide'"),
        (voc(), "<ymax>20</ymax>", "", r"A.XML, line 4: ymax is missing"),
        (voc(), "</annotation>", "", r"A.XML, line 8: this is not valid XML"),
        (voc(), "<xmax>25", "<xmax>3", r"line 4: a box has a negative"),
        (voc(), "<annotation>", "<annotation><size><width>40</width><height>20</height></size>", "40 x 20 pixels"),
        (yolo(), "1 1.0", "2 1.0", r"a.txt, line 3: there is no class 2"),
        (yolo(), "1 1.0", "1 nan", r"a.txt, line 3: a value is 'nan'"),
        (yolo(), "1 1.0", "1 15", r"line 3 seems to be in pixels"),
        (yolo(), "1 1.0", "1", r"line 3 has 4 values"),
        (yolo(), "0.", "0,", r"line 1 seems to have decimal commas"),
        (yolo(), "names", "nouns", "need class names"),
        (yolo() | {"set/labels/gone.txt": ""}, "", "", "no image goes with gone.txt"),
        (yolo() | {"other/a.txt": "", "other/b.png": ""}, "", "", "no image goes with a.txt"),
        (coco(), '"category_id": "ring"', '"category_id": 3', r"coco.json, line 39: the category_id 3"),
        (coco(), '"images": [', '"images" [', r"coco.json, line 2: this is not valid JSON"),
        (iml(), '"x": "15"', '"x": ""', r"annotations.json, line 16: a box's x is ''"),
        (iml() | voc(), "", "", "several kinds"),
    ],
)
def test_a_malformed_label_names_its_place(files, old, new, message, tmp_path):
    with pytest.raises(fedsmear.UserError, match=message):
        read(write(tmp_path, {name: text.replace(old, new) for name, text in files.items()}))


def test_classes_are_merged_and_ignored_and_unlisted_images_are_no_negatives(tmp_path):
    write(tmp_path, iml() | voc(), [*IMAGES, "set/images/unseen.png"])
    labels = tmp_path / "annotations.json"
    assert read(tmp_path, boxes=labels, class_map={"RING": "cell"})[1] == ("cell",)
    assert read(tmp_path, boxes=labels, class_map={"infected": "Pf", "cell": None})[1] == ("Pf",)
    assert read(tmp_path, boxes=labels, class_map={"ring": "ring"})[1] == ("cell", "ring")
    assert len(read(tmp_path, boxes=labels)[0].records) == 2
    assert read(tmp_path, boxes=tmp_path / "Annotations")[0].box_flaws()["without_label_file"] == 2


def test_roboflow_copies_of_one_field_stay_together(tmp_path):
    names = ["train/images/a_jpg.rf.01", "valid/images/a_jpg.rf.02", "train/images/b", "valid/images/b"]
    labels = {
        f"{name.replace('images', 'labels')}.txt": f"{number % 2} .5 .5 .2 .2" for number, name in enumerate(names)
    }
    inventory, _ = read(
        write(tmp_path, labels | {"data.yaml": "names: {0: no, 1: yes}"}, [f"{name}.png" for name in names])
    )
    assert inventory.groups.tolist() == [0, 1, 0, 2]
    private = fedsmear.settings(
        "preset=detect", f"data.root={tmp_path}", "labs=3", "privacy.epsilon=1", "privacy.unit=image"
    )
    assert not any(record.original for record in survey(private).listing.records)
    assert [each.names for each in inventory.placed] == [["no"], ["no"], ["yes"], ["yes"]]


def test_boxes_are_in_the_upright_image(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (40, 20), "pink").save(write(tmp_path, yolo()) / IMAGES[0], exif=exif)
    assert read(tmp_path)[0].placed[0].corners[0] == pytest.approx([2, 8, 10, 16])


@given(st.integers(0, 10**6))
def test_a_crops_box_is_where_its_cell_is(seed):
    y, x = np.mgrid[:150, :200] + 0.5
    field = np.where(((x - 120) / 20) ** 2 + ((y - 60) / 10) ** 2 < 1, 0, 200).astype(np.uint8)
    with closing(PixelCache(96)) as cache:
        cache.append(np.zeros((7, 9, 3), np.uint8))
        cache.append(np.dstack([field] * 3))
        fields = ImageSet(cache, *[np.array([1])] * 4, boxes=[np.array([[100, 50, 140, 70, 0.0]])])
        (pixels,), (boxes,) = Cropper(fields, 96, AugmentSettings()).draw(1, np.random.default_rng(seed))
    rows, columns = np.nonzero(pixels[..., 0] < 100)
    if not len(boxes):
        assert len(rows) < 0.6 * np.pi * 200
    elif boxes[0, :4].min() > 0 and boxes[0, :4].max() < 96:
        assert boxes[0, :4] == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1.5)


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="the public data sets are not here")
@pytest.mark.parametrize(
    ("folder", "boxes"),
    [("samples/makerere", {"plasmodium": 27}), ("bccd", {"Platelets": 361, "RBC": 4153, "WBC": 372})],
)
def test_public_sets_are_read_as_they_ship(folder, boxes):
    assert fedsmear.check_data(SHARED_DATA / folder)["classes"] == boxes


def test_folders_named_for_splits_are_not_taken_for_classes(tmp_path):
    files = {"labels/a.txt": "0 .5 .5 .2 .2", "classes.txt": "cell"}
    assert fedsmear.check_data(write(tmp_path, files, ["images/train/a.png", "images/val/b.png"]))["classes"] == {
        "cell": 1
    }
