import numpy as np
import pytest

import fedsmear
from fedsmear.cli.main import main
from tests.helpers import TINY, files_in, write_images

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory):
    """Noise with random labels can only be learned by heart."""
    folder, rng = tmp_path_factory.mktemp("overfit"), np.random.default_rng(0)
    names = [f"{rng.choice(['infected', 'healthy'])}/C{image // 3}_cell_{image}.png" for image in range(420)]
    words = ("backbones=[test_resnet@4]", "image.size=16", "labs=2", "partition=iid", "train.rounds=1", "augment=false")
    heads = ("heads=[svm]", "heads.frozen=true", "heads.grid.svm=1000", "heads.steps=30", "data.test_share=0.5")
    fedsmear.simulate(
        *TINY, *words, *heads, f"data.root={write_images(folder / 'data', names)}", f"out={folder / 'run'}"
    )
    before = files_in(folder / "run")
    results = fedsmear.audit_run(folder / "run", out=folder / "audit")
    assert files_in(folder / "run") == before and len(files_in(folder / "audit")) == 2
    return results, (folder / "audit/audit.html").read_text()


def test_an_overfitted_model_is_flagged_and_its_control_is_at_chance(overfitted):
    results, page = overfitted
    assert results["leaks_membership"] and results["passed"] and "LEAKS" in page
    assert len(results["membership"]) == 8 and page.count('<tr class="chosen">') == 4
    for attack in results["membership"]:
        if attack["model"] == "control":
            assert not attack["clear"] and attack["auc"]["value"] == pytest.approx(0.5, abs=0.12)
        else:
            assert attack["clear"] and attack["auc"]["value"] > 0.7


def test_mislabelled_canaries_show_in_an_overfitted_bundle(overfitted):
    bounds = overfitted[0]["bounds"]
    assert [each["claimed"] for each in bounds] == [None, None] and max(each["epsilon"] for each in bounds) > 0.3


def test_rows_give_validation_images_away_more_than_counts(overfitted):
    rows, counts = (overfitted[0]["validation_round"][form]["auc"]["value"] for form in ("rows", "counts"))
    assert rows > 0.98 and rows > counts > 0.55


def test_only_a_plain_update_gives_the_image_away(smears, tmp_path):
    fedsmear.simulate(*TINY, "backbones=[resnet18@4]", "train.rounds=1", f"data.root={smears}", f"out={tmp_path}")
    distances = fedsmear.audit_run(tmp_path, ["reconstruction"])["reconstruction"]["distances"]
    assert distances["plain"] < 0.7 * distances["nearest_other"] < min(distances["secure_sum"], distances["private"])
    assert (tmp_path / "audit.html").read_text().count("data:image/png") == 5


@pytest.mark.parametrize(("words", "message"), [(["--only", "all"], "no audit all"), ([], "is not a run")])
def test_mistakes_are_explained(words, message, tmp_path, capsys):
    assert main(["audit", str(tmp_path), *words]) == 1 and message in capsys.readouterr().err
