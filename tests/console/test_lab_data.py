"""Our data and Patients: the index behind them, their commands and their pages."""

import io
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup
from PIL import Image

from fedsmear.cli.main import main
from fedsmear.client.deploy import indexing, joining, operations
from fedsmear.client.deploy.holdings import holdings
from fedsmear.client.deploy.home import LabHome
from fedsmear.client.deploy.indexing import refresh_index
from fedsmear.client.deploy.labels import Labels
from fedsmear.client.deploy.patient import find_patient
from fedsmear.console.jobs import Jobs
from fedsmear.data.check import check_data
from fedsmear.data.images import file_digest
from fedsmear.files import write_csv
from fedsmear.privacy.ledger import Budget, Charge, Ledger
from tests.console.browsing import Browser, words

ODD = "<b>a/b & c</b>"


def draw(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (12, 12, 3), np.uint8)).save(path)


def lab_on(data, folder):
    joining.create_lab(home := LabHome(folder / "home"), "Oslo", data, [], require_dp=True)
    return home


@pytest.fixture(autouse=True)
def no_jobs(monkeypatch):
    monkeypatch.setattr(Jobs, "start", lambda *_: None)


@pytest.fixture
def data(tmp_path):
    for number in range(24):
        draw(tmp_path / "data" / ("sick" if number % 3 else "well") / f"C{number % 12}_cell_{number}.png", number)
    return tmp_path / "data"


@pytest.fixture
def home(data, tmp_path):
    return lab_on(data, tmp_path)


def test_the_index_counts_what_the_check_counts(home, data):
    held, found = holdings(home), check_data(data, "data.positive=sick")
    assert (held.images, held.patients, held.class_counts()) == (found["images"], found["patients"], found["classes"])
    assert [(own.patient, own.classes) for own in held.patient_counts(slice(9, 11))] == [
        ("C9", {"well": 2}),
        ("C10", {"sick": 2}),
    ]
    assert all(image.digest == file_digest(image.path).hex() for image in home.index.samples("well", 5))


def test_counts_and_pictures_follow_a_corrected_label(home):
    Labels(home).decide(home.index.images_of("C9")[0], "sick", "A technician")
    refresh_index(home)
    browser = Browser("lab", home)
    assert "1 labels corrected" in (said := browser.read("/data")) and "sick 17 images" in said and "C9 2 1 1" in said
    assert "sick well" in browser.read("/patients?id=C9")


def test_only_changed_files_are_opened_again(home, data, monkeypatch):
    opened, decode = [], indexing.decode_each
    monkeypatch.setattr(indexing, "decode_each", lambda paths, *rest: opened.extend(paths) or decode(paths, *rest))
    draw(data / "well/C0_cell_0.png", 100)
    draw(data / "well/C50_cell_1.png", 101)
    (data / "sick/C1_cell_1.png").unlink()
    refresh_index(home)
    assert [path.name for path in opened] == ["C0_cell_0.png", "C50_cell_1.png"]
    assert holdings(home).class_counts() == {"sick": 15, "well": 9}


def test_the_page_and_the_command_name_all_that_needs_mending(home, data, capsys):
    (data / "sick/C1_cell_90.png").write_text("not an image")
    (data / "notes.txt").write_text("")
    shutil.copy(data / "sick/C1_cell_1.png", data / "sick/C1_cell_91.png")
    shutil.copy(data / "sick/C2_cell_2.png", data / "sick/C4_cell_92.png")
    shutil.copy(data / "sick/C5_cell_5.png", data / "well/C5_cell_93.png")
    assert main(["lab", "data", "--home", str(home.folder)]) == 0
    for said in (capsys.readouterr().out, Browser("lab", home).read("/data")):
        for part in ("C1_cell_90.png cannot be read", "Exact copies: 1", "under two patients: 1", "both sick and well"):
            assert part in said
        assert "notes.txt" in said and "24 images" in said


def test_a_folder_that_has_gone_is_named_and_holds_up_no_withdrawal(home, data):
    digests = [image.digest for image in home.index.images_of("C3")]
    data.rename(data.with_name("moved"))
    refresh_index(home)
    assert f"{data} does not exist" in Browser("lab", home).read("/data")
    find_patient(home, "c3").withdraw()
    assert "renamed" in home.store().patients.withdrawn({digests[0]: "renamed"})


def test_a_small_lab_without_ids_is_told_of_both(data, tmp_path):
    joining.create_lab(home := LabHome(tmp_path / "home"), "Oslo", data, ["data.patient_pattern=none"], False)
    said = Browser("lab", home).read("/data")
    assert "no patient ids" in said and "Too small for its floor" in said


@pytest.mark.parametrize(
    "spoil", [operations.purge_cache, lambda home: next(home.index.folder.iterdir()).write_text("x" * 999)]
)
def test_a_purged_or_damaged_index_is_built_again(home, spoil):
    spoil(home)
    assert "has not been read yet" in Browser("lab", home).read("/data")
    refresh_index(home)
    assert home.index.image_count() == 24


def test_boxes_are_counted_and_their_fields_shown(fields, tmp_path):
    home = lab_on(fields, tmp_path)
    assert holdings(home).class_counts() == check_data(fields)["classes"]
    browser = Browser("lab", home)
    source = BeautifulSoup(browser.get("/data").text, "lxml").select_one(".gallery img")["src"]
    assert max(Image.open(io.BytesIO(browser.get(source).content)).size) <= 192


def test_no_picture_comes_from_outside_the_data_or_from_a_changed_file(data, tmp_path):
    draw(tmp_path / "secret.png", 99)
    (data / "well/C70_cell_1.png").symlink_to(tmp_path / "secret.png")
    home = lab_on(data, tmp_path)
    draw(data / "well/C0_cell_0.png", 98)
    browser = Browser("lab", home)
    ids = [home.index.images_of(patient)[0].id for patient in ("C70", "C0", "C1")]
    statuses = [browser.get(f"/data/images/{each}").status_code for each in ("..%2Fkeys.json", *ids)]
    assert statuses == [404, 404, 404, 200] and "outside the data folder: 1" in browser.read("/data")


@pytest.mark.parametrize("packed", [True, False])
def test_arrays_and_deep_images_have_their_own_pictures(tmp_path, packed):
    greys, source = (40, 120, 200), tmp_path / ("cells.npz" if packed else "data")
    if packed:
        np.savez(source, train_images=[np.full((8, 8), grey, np.uint8) for grey in greys], train_labels=greys)
    for grey in () if packed else greys:
        (source / str(grey)).mkdir(parents=True)
        Image.fromarray(np.pad(np.full((30, 30), grey << 8, np.uint16), 1, constant_values=65535)).save(
            source / f"{grey}/a.png"
        )
    browser = Browser("lab", home := lab_on(source, tmp_path))
    for grey in greys:
        drawn = browser.get(f"/data/images/{home.index.samples(str(grey), 1)[0].id}").content
        assert np.median(Image.open(io.BytesIO(drawn))) == pytest.approx(grey, abs=3)


def test_a_patient_is_found_by_any_spelling_and_stays_text(data, tmp_path):
    files = sorted(data.glob("*/*.png"))
    rows = [(file.relative_to(data), file.parent.name, [ODD, "007", "x"][n % 3]) for n, file in enumerate(files)]
    write_csv(data / "list.csv", ["path", "label", "patient"], rows)
    browser = Browser("lab", home := lab_on(data / "list.csv", tmp_path))
    home.store().ledger.reserve(Charge("study-1", "plan", "patient", Budget(3, 1e-5)), ["007"], Budget(10, 1e-4))
    said = browser.read("/patients?id=7.0")
    assert "epsilon 3 of 10" in said and "study-1" in said and "Images 8" in said and "A coin is right" in said
    link = BeautifulSoup(browser.get("/data").text, "lxml").find("a", string=ODD)["href"]
    assert f"Patient {ODD}" in browser.read(link)
    assert "Withdrawn" in words(browser.submit("/patients/withdraw", id=ODD.upper(), sure="yes"))


def test_a_withdrawal_takes_what_the_index_has_not_seen_and_erases_the_patient_from_it(home, data):
    draw(data / "well/C11_cell_50.png", 50)
    draw(data / "well/C77_cell_51.png", 51)
    browser, shown = Browser("lab", home), home.index.images_of("C11")[0]
    assert "No patient C77" in browser.read("/patients?id=C77")
    assert browser.submit("/patients/withdraw", id="C11").status_code == 400
    assert "no patient C78" in words(browser.submit("/patients/withdraw", id="C78", sure="yes"))
    assert not home.store().patients.withdrawn()
    for patient in ("C11", "C77"):
        browser.submit("/patients/withdraw", id=patient, sure="yes")
    new = {file_digest(file).hex(): file.name for file in data.glob("well/*_5[01].png")}
    assert home.store().patients.withdrawn(new).keys() == {"c11", "c77", *new.values()}
    assert browser.get(f"/data/images/{shown.id}").status_code == 404
    assert b"C11_cell" not in (home.index.folder / "images.sqlite").read_bytes()
    for file in data.glob("*/C11_*"):
        file.rename(file.with_name(file.name.replace("C11", "C88")))
    refresh_index(home)
    assert (home.index.image_count(), home.index.patient_count()) == (22, 11)


@pytest.mark.parametrize("seed", range(3))
def test_one_patients_account_is_their_entry_among_all(tmp_path, seed):
    rng, ledger, names = np.random.default_rng(seed), Ledger(tmp_path / "ledger.sqlite"), ["a", "b", "c", "07", "7"]
    for study in range(4):
        owners = {f"image{number}": str(rng.choice(names)) for number in rng.choice(12, 4)}
        ledger.reserve(
            Charge(str(study), "plan", "patient", Budget(0.1, 1e-7)), set(owners.values()), Budget(99, 1), owners
        )
    for name in names:
        owners = {f"image{rng.integers(12)}": name}
        everyone = ledger.accounts("patient", owners)
        assert name not in everyone or ledger.account_of(name, "patient", owners) == everyone[name]


def test_a_stored_index_opens_whole(tmp_path):
    index = LabHome(shutil.copytree(Path(__file__).parents[1] / "formats/index-1", tmp_path / "lab")).index
    assert index.class_counts() == Counter(Parasitized=2, Uninfected=2) and index.patient_count() == 2
    assert len(index.images_of("c1")) == 2 and "Too small" in index.reading().findings[0].text
