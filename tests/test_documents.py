"""Files and settings that are too deep, too long or too large get a line, not a traceback or a hang."""

import json
from pathlib import Path

import pytest

import fedsmear
from fedsmear import UserError
from fedsmear.cli.main import main
from fedsmear.configs import compose
from fedsmear.documents import parse_json, parse_yaml
from fedsmear.protocol.cards import LabCard

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))
YAML = {
    "brackets": ("seed: " + "[" * 100_000, "nested"),
    "indents": ("".join(" " * n + "a:\n" for n in range(2000)), "nested"),
    "chain": ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(300)), "nested"),
    "bomb": (BOMB, "aliases"),
    "merges": (
        "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)),
        "aliases",
    ),
    "loop": ("train: &a {rounds: *a}", "aliases"),
    "digits": ("seed: " + "9" * 5000, "digits"),
    "hex": ("seed: 0x" + "f" * 5000, "digits"),
    "base 60": ("seed: 1" + ":59" * 5000, "digits"),
    "date": ("seed: 2020-13-45", "month"),
}
JSON = {
    "deep": '{"format": 1, "a": ' + "[" * 100_000 + "]" * 100_000 + "}",
    "fairly deep": '{"format": 1, "a": ' + "[" * 400 + "]" * 400 + "}",
    "digits": '{"format": 1, "a": ' + "9" * 5000 + "}",
    "beyond a float": '{"format": 1, "a": ' + "9" * 400 + "}",
    "infinite": '{"format": 1e999}',
}


@pytest.mark.parametrize("kind", YAML)
def test_unreasonable_yaml_is_refused_by_name(kind, tmp_path):
    text, cause = YAML[kind]
    (file := tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(UserError, match=rf"settings\.yaml.*{cause}") as refusal:
        fedsmear.settings(f"config={file}")
    assert len(str(refusal.value)) < 500 and "\n" not in str(refusal.value)


def test_ordinary_aliases_and_long_numbers_are_read():
    assert parse_yaml("a: &a {x: 1}\nb: {<<: *a, y: [*a]}", Path())["b"] == {"x": 1, "y": [{"x": 1}]}
    assert parse_yaml(f"a: '{'7' * 500}'\nb: no", Path(), as_text=True) == {"a": "7" * 500, "b": "no"}
    assert parse_json(json.dumps([2**128, 1e300]), Path()) == [2**128, 1e300]


@pytest.mark.parametrize("kind", JSON)
def test_unreasonable_json_is_refused_by_name(kind, tmp_path):
    for name, read in [
        ("card.json", LabCard.read),
        ("manifest.json", lambda file: fedsmear.predict(file.parent, "cell.png")),
        ("run.json", lambda file: fedsmear.resume(file.parent)),
    ]:
        (tmp_path / name).write_text(JSON[kind])
        with pytest.raises(UserError, match=f"{name} is damaged"):
            read(tmp_path / name)


@pytest.mark.parametrize(
    "key",
    [
        *(f"fusion.search.{name}" for name in ("whales", "woa_iterations", "population", "generations")),
        *(f"train.{name}" for name in ("rounds", "local_epochs", "min_steps", "batch_size")),
        *(f"privacy.{name}" for name in ("head_rounds", "finetune_rounds", "tree_rounds", "images_a_patient")),
        *("heads.rounds", "heads.forest_size", "heads.steps", "detect.private_crops", "labs", "image.size"),
    ],
)
def test_an_absurd_size_is_refused_with_its_limit(key):
    with pytest.raises(UserError, match=rf"{key}=1000000000: it can be at most [\d,]+"):
        fedsmear.settings(f"{key}=1000000000")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["fusion.search.population=100000", "fusion.search.generations=100000"], "population times generations"),
        (["seed=" + "9" * 5000], "digits"),
        (["backbones=" + "[" * 5000 + "]" * 5000], "nested"),
        (["a" + ".a" * 5000 + "=1"], "nested"),
        (["--multirun", "seed=range(0,1000000000000)"], "runs"),
    ],
)
def test_an_absurd_word_gets_one_line(words, cause, capsys):
    assert main(["simulate", *words]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and len(line) < 300


def test_large_but_plausible_settings_pass():
    large = ("train.rounds=100000", "train.batch_size=4096", "train.local_epochs=500", "train.patience=999999999")
    compose.settings(*large, "fusion.search.population=100000", "fusion.search.generations=500", f"seed={2**64}")
