"""From `key=value` words to frozen settings. Hydra goes no further than this file."""

import itertools
import math
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, ListConfig, OmegaConf

from fedsmear.configs.description import Description
from fedsmear.configs.lora import LoraSettings
from fedsmear.configs.privacy import MIN_IMAGES
from fedsmear.configs.schema import DeployedSettings, Settings, StudySettings
from fedsmear.configs.task_rules import TASK_RULES
from fedsmear.configs.validation import known_keys, read_tree, validated
from fedsmear.documents import MOST_DIGITS
from fedsmear.errors import UserError, brief
from fedsmear.faults import WRONG_SHAPE

FOLDER = Path(__file__).parent
PRESETS = sorted(path.stem for path in (FOLDER / "preset").glob("*.yaml"))
# Taken as typed: Hydra's grammar has no room for accents, brackets or backslashes.
TEXT_KEYS = {
    "out",
    "config",
    "start_from",
    "positive",
    "lab.stores",
    "ray.address",
    "data.root",
    "data.manifest",
    "data.boxes",
    "detect.weights",
    "data.positive",
    "data.patient_pattern",
    "data.patient_column",
}
CLASS_MAP = "data.class_map"
ROUND_SIZE = ("train.min_steps", "train.batch_size", "train.local_epochs", "train=", "config=")
PART_ROUNDS = 20  # of private fine-tuning, for a user who has chosen what trains
MOST_RUNS = 10_000  # of a sweep
MOST_BRACKETS = 10  # open at once in one word. Hydra's parser recurses on them
_HYDRA = threading.Lock()  # it has one state for the whole process
Words = str | Mapping[str, Any] | StudySettings  # `key=value`, a nested or dotted dict, or what `settings` returned
Study = TypeVar("Study", bound=StudySettings)


class Defaults(dict[str, Any]):
    """Dotted settings that suit a Python object. They change the preset, and all that the user sets changes them."""


class DefaultsWithoutPreset(Defaults):
    """Those that also give way to a preset that the user names."""


class PrivateDefaults(Defaults):
    """Those that hold only in a study with a budget."""


def settings(*overrides: Words, base: Settings | None = None) -> Settings:
    """The settings of a simulation: the preset (or `base`), then the `config=` file, then each override."""
    return _compose(Settings, overrides, base)


def deployed_settings(*overrides: str) -> DeployedSettings:
    """The settings of a study on real labs. Unless the user has sized them, rounds reach the labs' default floor."""
    chosen = _compose(DeployedSettings, overrides)
    sizing = ("train.min_steps",) if chosen.recipes else ROUND_SIZE  # the census sizes a recipe's rounds
    sized = any(word.lstrip("+").startswith(sizing) for word in overrides)
    if sized or chosen.train.min_steps >= (steps := chosen.train.steps_for(MIN_IMAGES)):
        return chosen
    return _compose(DeployedSettings, [*overrides, f"train.min_steps={steps}"])


def listed(texts: Sequence[str]) -> str:
    """The value of a setting that lists these texts, whatever characters they hold."""
    return f"[{','.join(QuotedString(text, Quote.single).with_quotes() for text in texts)}]"


def _compose(schema: type[Study], overrides: Sequence[Words], base: Study | None = None) -> Study:
    base = next((each for each in overrides if isinstance(each, schema)), base)
    changes = changes_in(overrides)
    defaults = _defaults_in(overrides, base, has_preset=bool(changes.keys() & {"preset", "config"}))
    file = changes.pop("config", None)
    written = read_tree(Path(file)) if file else {}
    given = dict(_dotted(written)) | dict(_dotted(changes))
    rules = TASK_RULES.get(str(changes.get("task", written.get("task"))), StudySettings().rules)
    preset = changes.pop("preset", rules.preset_for(given))
    preset = next((own for own in TASK_RULES.values() if own.preset == preset), rules).in_place_of(preset, given)
    tree = (
        base.model_dump(mode="json")
        if base
        else {key: value for key, value in _preset(preset).items() if key in schema.model_fields}
    )
    _give_way(tree, defaults)
    _merge_dotted(tree, _plain(defaults))
    suggested = {} if base else tree.pop("strategy", {})
    if file and (Path(file).parent / "run.json").exists():  # a stored run that names no strategy used FedAvg
        suggested = {}
        _merge(tree, {"heads": {"rounds_at_once": 1}})  # and one without this key boosted round by round
        if "data" in schema.model_fields:  # and one without these keys read no split, and no further column of ids
            _merge(tree, {"data": {"own_split": False, "patient_column": "none"}})
    _give_way(tree, given)
    _merge(tree, written)
    _give_way(tree, dict(_dotted(changes)))
    _merge_dotted(tree, changes)
    chosen = validated(schema, tree)
    if chosen.private and any(isinstance(each, PrivateDefaults) for each in overrides):
        return _compose(schema, [Defaults(own) if isinstance(own, PrivateDefaults) else own for own in overrides], base)
    # A private preset trains only a head, which would leave a choice of layers without effect.
    newly_partial = chosen.train.is_partial and not (base and base.private and base.train.is_partial)
    if chosen.private and newly_partial and "privacy.finetune_rounds" not in given:
        _merge(tree, {"privacy": {"finetune_rounds": chosen.privacy.finetune_rounds or PART_ROUNDS}})
        chosen = validated(schema, tree)
    # A preset's strategy gives way to settings that cannot have one. A strategy that the user names is refused instead.
    if suggested and not chosen.private and not chosen.compression:
        chosen = validated(schema, tree | {"strategy": suggested | chosen.strategy.model_dump(exclude_unset=True)})
    # A run's own config.yaml lists every key, with `epsilon: null` where it had no budget.
    privacy = written["privacy"] if isinstance(written.get("privacy"), dict) else {}
    _check_effect(chosen, [*changes, *(f"privacy.{key}" for key in privacy if "epsilon" not in privacy)])
    return chosen


def _defaults_in(overrides: Sequence[Words], base: StudySettings | None, has_preset: bool) -> dict[str, Any]:
    """Of settings that are already composed, those that differ from the usual ones count as the user's."""
    tiers = (each for each in overrides if isinstance(each, Defaults) and not isinstance(each, PrivateDefaults))
    taken = (each for each in tiers if not (has_preset and isinstance(each, DefaultsWithoutPreset)))
    defaults = {key: value for each in taken for key, value in each.items()}
    if not (base and defaults):
        return defaults
    usual = settings({"privacy.epsilon": base.privacy.epsilon})
    return {key: value for key, value in defaults.items() if attrgetter(key)(base) == attrgetter(key)(usual)}


def _merge_dotted(tree: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        parts = key.split(".", 2) if key.startswith(CLASS_MAP) else key.split(".")
        for part in reversed(parts):
            value = {part: value}
        _merge(tree, value)


def check_takes(overrides: Sequence[Words], takes: Sequence[str]) -> None:
    """Refuses settings that do not apply to a saved model. In `takes`, a final `*` stands for anything."""
    keys = [
        key
        for each in overrides
        for key in ([each.lstrip("+").partition("=")[0]] if isinstance(each, str) else changes_in([each]))
    ]
    if unused := [key for key in keys if not any(fnmatchcase(key, pattern) for pattern in takes)]:
        word = next((each for each in overrides if isinstance(each, str) and f"{unused[0]}=" in each), unused[0])
        raise UserError(
            f"{word} does not apply to a saved model. This command takes {', '.join(takes[:-1])} and {takes[-1]}."
        )


def changes_in(overrides: Sequence[Words]) -> dict[str, Any]:
    """What the words and dicts set, by dotted key. Of two that set one key, the later counts."""
    changes: dict[str, Any] = {}
    for each in overrides:
        if not isinstance(each, str | Mapping | StudySettings):
            raise UserError(f"{brief(repr(each))} is not a setting. Give words such as 'labs=5', or a dict.")
        if not isinstance(each, StudySettings | Defaults):
            for key, value in [_parse(each)] if isinstance(each, str) else _entries(_plain(each)):
                changes.pop(key, None)
                changes[key] = value
    return changes


def is_section(key: str) -> bool:
    """Whether this dotted key holds further settings, as `train` does."""
    return any(known.startswith(f"{key}.") for known in known_keys(Settings))


def _entries(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A dict's settings as the words would give them. Its values never pass through Hydra, so text stays as it is."""
    for name, value in tree.items():
        key = prefix + name
        if isinstance(value, dict) and is_section(key):
            yield from _entries(value, f"{key}.")
        elif isinstance(value, dict) and key == CLASS_MAP:
            yield key, {old: None if new is None else str(new) for old, new in value.items()}
        else:
            yield key, str(value) if _is_text(key) and isinstance(value, int | float) else value


def _plain(value: Any) -> Any:
    """A copy made of Python's own lists, dicts, numbers and text."""
    if isinstance(value, DictConfig | ListConfig):
        value = OmegaConf.to_container(value, resolve=True)
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(each) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _dotted(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from _dotted(value, f"{key}.") if isinstance(value, dict) and not prefix else [(f"{prefix}{key}", value)]


def _give_way(tree: dict[str, Any], given: Mapping[str, Any]) -> None:
    """What the user sets holds in every recipe, and rounds that the user has sized are not sized again."""
    if "image.scale" in given and "image.cell" not in given and isinstance(tree.get("image"), dict):
        tree["image"].pop("cell", None)  # a preset's, which would leave the user's factor unused
    with suppress(*WRONG_SHAPE):  # recipes that are malformed get their own message later
        for changes, key in itertools.product((recipe.get("changes", {}) for recipe in tree.get("recipes", ())), given):
            section, _, name = key.partition(".")
            changes.get(section, {}).pop(name, None) if name else changes.pop(section, None)
        if "train.local_epochs" in given and "train.round_images" not in given:
            _give_way(tree, {"train.round_images": None})
            tree["train"]["round_images"] = None


def _check_effect(chosen: StudySettings, keys: Sequence[str]) -> None:
    """Someone who types a privacy setting must not get a run without privacy."""
    for key in keys if not chosen.private else ():
        if key.startswith("privacy.") and key not in ("privacy.epsilon", "privacy.secure_sums"):
            raise UserError(f"{key} does nothing without a budget. Add privacy.epsilon, such as privacy.epsilon=8.")
    if chosen.private and chosen.train.lora.rank and not chosen.privacy.finetune_rounds:
        raise UserError(f"Under DP, LoRA trains in privacy.finetune_rounds. Set that to {PART_ROUNDS}, or drop LoRA.")
    if getattr(chosen, "runtime", "ray") != "ray" and any(key.startswith("ray.") for key in keys):
        raise UserError("ray.* does nothing on the embedded runtime. Add runtime=ray.")
    for other in TASK_RULES.values():
        if other is not chosen.rules and (idle := [key for key in keys if key.startswith(other.own_settings)]):
            raise UserError(f"{idle[0]} {other.misplaced}")


def sweep(overrides: Sequence[Any]) -> list[tuple[list[str], list[Words]]]:
    """For each run of a `--multirun`, the words that set it apart, and all its overrides."""
    choices = [_choices(each) if isinstance(each, str) else [each] for each in overrides]
    if math.prod(map(len, choices)) > MOST_RUNS:
        raise UserError(f"This sweep has more than {MOST_RUNS:,} runs. Give fewer values.")
    runs = []
    for words in itertools.product(*choices):
        swept = [word for word, options in zip(words, choices, strict=True) if len(options) > 1]
        runs.append((swept, list(words)))
    return runs


def _choices(word: str) -> list[str]:
    if _is_text(word.partition("=")[0]) or not (override := _hydra_override(word)).is_discrete_sweep():
        return [word]
    values = itertools.islice(override.sweep_string_iterator(), MOST_RUNS + 1)
    return [f"{override.key_or_group}={value}" for value in values]


def _is_text(key: str) -> bool:
    return key.lstrip("+") in TEXT_KEYS or key.lstrip("+").startswith(CLASS_MAP)


def _parse(word: str) -> tuple[str, Any]:
    key, equals, text = word.lstrip("+").partition("=")
    if not equals:
        raise UserError(f"{word!r} is not a setting. Write key=value, such as labs=5.")
    if key in Description.model_fields:  # prose, in which quotes and `null` are meant as they stand
        return key, text
    if key == CLASS_MAP and text != "null":
        return key, parse_class_map(text)
    if _is_text(key):
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        return key, text[1:-1] if quoted else None if text in ("", "null") else text
    override = _hydra_override(word)
    if override.is_sweep_override():
        raise UserError(f"{word} gives several values. Add --multirun for a sweep, or write a list as [a,b].")
    return key, override.value()


def parse_class_map(text: str) -> dict[str, str | None]:
    """A class map from text such as `{old:new,other:ignore}`."""
    pairs = [[side.strip(" '\"") for side in pair.split(":")] for pair in text.strip("{}").split(",")]
    if any(len(pair) != 2 or not all(pair) for pair in pairs):
        raise UserError("Write the class map as data.class_map='{old:new,other:ignore}'.")
    return {old: None if new == "null" else new for old, new in pairs}


def _hydra_override(word: str) -> Override:
    depths = itertools.accumulate((character in "[{(") - (character in "]})") for character in word)
    if max(depths, default=0) > MOST_BRACKETS or word.partition("=")[0].count(".") > MOST_BRACKETS:
        raise UserError(f"{brief(word, 60)} is nested more deeply than any setting. See `fedsmear settings`.")
    if re.search(rf"[\d_]{{{MOST_DIGITS + 1}}}", word):
        raise UserError(f"{brief(word, 60)} holds a number of more than {MOST_DIGITS} digits. Give a smaller one.")
    try:
        return OverridesParser.create().parse_overrides([word])[0]
    except HydraException as error:
        raise UserError(f"Cannot read {word!r}. Put text with unusual characters in inner quotes.") from error


def _preset(name: Any) -> dict[str, Any]:
    if name not in PRESETS:
        raise UserError(f"There is no preset {name}. Choose from {', '.join(PRESETS)}.")
    with _HYDRA, initialize_config_dir(str(FOLDER), version_base="1.3"):
        tree: Any = OmegaConf.to_container(compose("config", [f"preset={name}"]))
    return dict(tree)


def _merge(tree: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        if key == "heads" and not isinstance(value, dict):  # so that it leaves the other `heads.*` settings alone
            value = {"kinds": value}
        if key == "lora":
            value = LoraSettings.spelt_out(value)
        if key == "strategy" and isinstance(value, str):
            value = {"name": value}
        if isinstance(value, dict) and isinstance(tree.get(key), dict):
            _merge(tree[key], value)
        else:
            tree[key] = value
