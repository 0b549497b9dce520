"""What `predict` writes for patients, and what it leaves alone."""

import base64
import csv
import io
import re
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fedsmear
from fedsmear.cli.main import main
from fedsmear.inference.predictor import Options, load_predictor
from fedsmear.models.detector.reading import FieldReading
from fedsmear.models.detector.roles import Roles
from fedsmear.models.patient_rule import ErrorRates, PatientRule, Rate
from fedsmear.simulation.synthetic import write_smears
from fedsmear.slide.pages import page_names, render_page
from fedsmear.tasks.detection import predict as detection

STORED = Path(__file__).parents[1] / "formats"
CLASSIFIER, DETECTOR = STORED / "3/model", STORED / "2/detector"


@pytest.fixture
def slides(tmp_path, monkeypatch):
    """Three patients' folders of 15 cells each."""
    monkeypatch.chdir(tmp_path)
    write_smears(tmp_path / "drawn", patients=3, cells=15, size=32)
    for number, file in enumerate(sorted(tmp_path.glob("drawn/*/*.png"))):
        (folder := Path("slides", ("P01", "=2+2", "<b>Zoë")[number % 3])).mkdir(parents=True, exist_ok=True)
        file.rename(folder / f"{number}.png")
    return Path("slides")


def predict(*words):
    return main(["predict", str(CLASSIFIER), *map(str, words), "--out", "x.csv"])


def rows(file):
    return list(csv.DictReader(io.StringIO(Path(file).read_text(encoding="utf-8"))))


def parsed(file):
    return BeautifulSoup(Path(file).read_text(encoding="utf-8"), "html.parser")


def test_each_patient_gets_a_row_and_a_page_that_agree_with_the_cells(slides, capsys):
    shutil.copy(slides / "P01/0.png", slides / "P01/copy.png")
    assert predict(slides) == 0
    told = capsys.readouterr().out
    assert "0 positive, 0 negative, 3 undecided" in told and "folders' names" in told and "Research software" in told
    cells = [row for row in rows("x.csv") if "copy" not in row["path"]]
    called = Counter(Path(row["path"]).parent.name for row in cells if row["label"] == "Parasitized")
    patients = {row["patient"]: row for row in rows("x-patients.csv")}
    assert set(patients) == {"P01", "'=2+2", "<b>Zoë"} and "counted once" in patients["P01"]["notes"]
    for name, row in patients.items():
        assert (row["cells_examined"], int(row["cells_called"])) == ("15", called[name.lstrip("'")])

    pages = {link.text: parsed(Path("x-patients", link["href"])) for link in parsed("x-patients/index.html")("a")}
    for name, page in pages.items():
        assert page.h1.text == f"Patient {name}" and not page("script") and "not a medical device" in page.text
        own = [row for row in cells if Path(row["path"]).parent.name == name]
        own.sort(key=lambda row: -float(row["p_Parasitized"]))
        assert [Path(row["path"]).name for row in own[:12]] == [Path(each.small.text).name for each in page("figure")]
        assert all(image["src"].startswith("data:") for image in page("img"))
    assert len(pages) == 3


def test_no_stale_file_stays_and_none_of_the_users_goes(slides, capsys):
    assert predict(slides) == 0
    Path("x.csv").unlink()
    assert predict(slides / "P01/0.png") == 1 and "x-patients.csv exists" in capsys.readouterr().err
    shutil.copy("x-patients/P01.html", "x-patients/signed.html")
    assert predict(slides / "P01", "--force") == 0
    assert {file.name for file in Path("x-patients").iterdir()} == {"P01.html", "index.html", "signed.html"}
    Path("x-patients/signed.html").unlink()
    assert predict(slides, "--force", "--no-pages") == 0 and not Path("x-patients").exists()
    assert predict(slides, "--force", "--patient-pattern", "none") == 0 and not list(Path().glob("x-*"))

    mine = [Path("x-patients.csv"), Path("x-patients/index.html")]
    mine[1].parent.mkdir()
    for file in mine:
        file.write_text("patient,result\nA,positive\n")
    capsys.readouterr()
    assert predict(slides, "--force") == 0 and capsys.readouterr().out.count("is in the way") == 2
    assert predict(slides / "P01/0.png", "--force") == 0
    assert [file.read_text() for file in mine] == ["patient,result\nA,positive\n"] * 2


def test_a_shared_image_and_an_id_of_two_labs_are_noted(slides):
    shutil.copy(slides / "P01/0.png", "again.png")
    Path("list.csv").write_text("path,patient,lab\nslides/P01/0.png,A,x\nslides/P01/3.png,A,y\nagain.png,B,x")
    first, second = fedsmear.predict(CLASSIFIER, "list.csv").patients
    assert "filed under B" in first["notes"] and "used at x, y" in first["notes"] and "under A" in second["notes"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([7, 3, 1, 2, 2], ["positive", 13, 4, 2]),
        ([12, 0, 0, 3, 0], ["positive", 15, 0, 3]),
        ([13, 0, 0, 0, 2], ["negative", 13, 0, 0]),
        ([3, 0, 0, 0, 12], ["undecided", 3, 0, 0]),
    ],
)
def test_gametocytes_make_a_patient_positive_but_are_not_counted(slides, monkeypatch, cells, expected):
    predictor, classes = load_predictor(CLASSIFIER, "cpu"), ("rbc", "ring", "schizont", "gametocyte", "leukocyte")
    answer = np.eye(5)[np.repeat(range(5), cells)], None, None
    monkeypatch.setattr(type(predictor.bundle), "judge", lambda self, batches: list(batches) and answer)
    rates = ErrorRates(false=Rate(mean=0.001, correlation=0.001), true=Rate(mean=0.95, correlation=0.001))
    rule = PatientRule(specificity=0.95, threshold=0.9, sure=rates, called=rates, usual_cells=20)
    bundle = replace(predictor.bundle, classes=classes, positive=None, threshold=None, rule=rule)
    found = replace(predictor, bundle=bundle).predict([slides / "P01"], Options())
    (row,), page = found.patients, render_page(*found.details)
    assert [row[name] for name in ("result", "cells_examined", "cells_called", "gametocytes")] == expected
    assert row["corrected_low"] <= 100 * expected[2] / expected[1] <= row["corrected_high"]
    assert (row["rules_out"] is not None) == ("rules out" in page) == (row["result"] == "negative")


def test_a_thick_film_uses_the_patients_white_cells_and_shows_each_parasite_in_its_place(tmp_path, monkeypatch):
    pixels = np.full((200, 400, 3), 230, np.uint8)
    pixels[40:60, 290:310] = (200, 0, 0)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    Image.fromarray(pixels).save(tmp_path / "b.bmp")
    (tmp_path / "list.csv").write_text("path,patient,WBC,mpp\na.png,A,5.0,0.1\nb.bmp,B,,")
    boxes = np.array(
        [[290, 40, 310, 60, 1, 0.9], [0, 0, 9, 9, 2, 0.8], [20, 90, 60, 130, 0, 0.9], [90, 90, 99, 99, 1, 0.1]]
    )

    def read(bundle, records, scale):
        for each in records:
            yield FieldReading(
                boxes, boxes[:3], (None,) * 3, each.microns_per_pixel or scale, "given", each.name, (400, 200), pixels
            )

    monkeypatch.setattr(detection, "read_fields", read)
    predictor, roles = load_predictor(DETECTOR, "cpu"), Roles(parasites=(1, 2), red_cells=(), white_cells=(0,))
    bundle = replace(predictor.bundle, classes=("wbc", "Rings", "gametocyte"), roles=roles)
    found = replace(predictor, bundle=bundle).predict([tmp_path / "list.csv"], Options(microns_per_pixel=0.2))
    found.write_csv(tmp_path / "x.csv")
    assert [row["stage"] for row in rows(tmp_path / "x.csv")[:3]] == ["ring", "", "gametocyte"]
    assert [row["microns_per_pixel"] for row in found.images] == [0.1, 0.2]
    own, assumed = found.patients
    assert list(own)[:10] == [
        "patient",
        "images",
        "n_wbc",
        "n_Rings",
        "n_gametocyte",
        "parasitaemia",
        "low",
        "high",
        "unit",
        "result",
    ]
    assert (own["parasitaemia"], assumed["parasitaemia"], own["gametocytes"]) == (5000, 8000, 1)
    assert "8,000" in assumed["notes"] and "8,000" not in own["notes"]

    figures = BeautifulSoup(render_page(found.details[0]), "html.parser")("figure")
    assert [each.b.text.split(". ")[1] for each in figures] == ["ring", "gametocyte", "not called"]
    assert figures[0].select_one(".field i")["style"] == "left: 75.0%; top: 25.0%"
    cell = Image.open(io.BytesIO(base64.b64decode(figures[0].img["src"].split(",")[1])))
    assert cell.getpixel((cell.width // 2, cell.height // 2)) == pytest.approx((200, 0, 0), abs=10)


@given(
    st.lists(
        st.text() | st.sampled_from(["index", "INDEX", "nul", "a", "A", "a/b", "a_b", "..", "a" * 300]), unique=True
    )
)
def test_pages_have_safe_and_distinct_names(ids):
    names = [name.lower() for name in page_names(ids)]
    assert len({*names, "index.html", "nul.html"}) == len(ids) + 2
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9_~-]{0,80}\.html", name) for name in names)
