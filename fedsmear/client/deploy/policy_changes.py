"""A lab's settings in plain words, and changing them. The words are the comments of the template, policy.yaml."""

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from filelock import FileLock

from fedsmear.client.deploy.home import POLICY_TEMPLATE, LabHome, LabSettings
from fedsmear.configs.compose import parse_class_map
from fedsmear.configs.validation import validated
from fedsmear.documents import parse_yaml
from fedsmear.errors import UserError, brief, did_you_mean
from fedsmear.faults import WRONG_SHAPE
from fedsmear.files import write_atomically
from fedsmear.yaml_editing import with_value

PLACES = ("root", "manifest", "boxes")  # they decide which of the machine's files are the lab's data


def _adds(old: tuple[str, ...], new: tuple[str, ...]) -> bool:
    return "*" not in old and not set(new) <= set(old)


# Whether going from one value to another protects patients less. For a rule that is not listed, any change may.
WEAKENS: dict[str, Callable[[Any, Any], bool]] = {
    **dict.fromkeys(("require_dp", "approval", "secure_sums", "blur"), operator.gt),
    **dict.fromkeys(("min_colluders", "min_cohort", "min_images", "min_patients"), operator.gt),
    **dict.fromkeys(("cap_epsilon", "cap_delta", "shared_noise", "answers_alone"), operator.lt),
    **dict.fromkeys(("tasks", "models", "group_by"), _adds),
    "barred_columns": lambda old, new: _adds(new, old),
    **dict.fromkeys(("patient_pattern", "patient_column", "ids_per_lab"), operator.ne),  # one may become several
    "plugins": lambda old, new: not set(new) <= set(old),
    "unit": lambda _, new: new == "image",
    "max_message_mb": lambda *_: False,
}


@dataclass(frozen=True)
class Setting:
    """One key of policy.yaml, with what it means."""

    path: tuple[str, ...]
    heading: str
    title: str
    words: str

    @property
    def key(self) -> str:
        """Its name, which no other setting has."""
        return self.path[-1]

    @property
    def _type(self) -> Any:
        model: Any = LabSettings
        for name in self.path:
            model = model.model_fields[name].annotation
        return model

    @property
    def choices(self) -> tuple[str, ...]:
        """All that it can be, if those are few."""
        return ("yes", "no") if self._type is bool else get_args(self._type) * (get_origin(self._type) is Literal)

    def value(self, settings: LabSettings) -> Any:
        """Its value among `settings`."""
        return reduce(getattr, self.path, settings)

    def text(self, settings: LabSettings) -> str:
        """Its value as a person would type it. Nothing stands for none."""
        match value := self.value(settings):
            case bool():
                return "yes" if value else "no"
            case tuple():
                return ", ".join(value)
            case dict():
                return ", ".join(f"{old}: {new or 'ignore'}" for old, new in value.items())
            case _:
                return "" if value is None else str(value).removesuffix(".0" * isinstance(value, float))

    def parse(self, text: str) -> Any:
        """What was typed, ready to be validated."""
        text = text.strip()
        if get_origin(self._type) is tuple:
            return [
                name for part in text.removeprefix("[").removesuffix("]").split(",") if (name := part.strip(" '\""))
            ]
        if text in ("", "null", "{}") and type(None) in get_args(self._type):
            return None
        return parse_class_map(text) if self.key == "class_map" else text.lower() if self.choices else text


@cache
def policy_settings() -> dict[str, Setting]:
    """Each setting that can be changed, by its key.

    In the template `## ` begins a heading, and `# Title: words` describes the next key that has no words yet.
    """
    found, waiting, heading, section = {}, [], "", ""
    for line in re.sub(r"\n *#   ", " ", POLICY_TEMPLATE.read_text()).splitlines():
        if match := re.fullmatch(r" *## (.+)", line):
            heading = match[1]
        elif match := re.fullmatch(r" *# ([^:]+): (.+)", line):
            waiting.append(match.groups())
        elif match := re.fullmatch(r"(\w+):", line):
            section = match[1]
        elif waiting and (match := re.match(r"( *)(\w+): ", line)):
            found[match[2]] = Setting((section, match[2]) if match[1] else (match[2],), heading, *waiting.pop(0))
    return found


def by_heading() -> dict[str, list[Setting]]:
    """The settings under their headings, with the rules before the data and the machine."""
    groups: dict[str, list[Setting]] = {}
    for setting in sorted(policy_settings().values(), key=lambda setting: setting.path[0] != "policy"):
        groups.setdefault(setting.heading, []).append(setting)
    return groups


@dataclass(frozen=True)
class Change:
    """One setting's old and new value, as they are typed."""

    setting: Setting
    old: str
    new: str
    weakens: bool

    def __str__(self) -> str:
        return f"{self.setting.title} ({self.setting.key}): from {self.old or 'none'} to {self.new or 'none'}."


class Unconfirmed(UserError):
    """Changes that weaken protection, to which nobody has agreed yet."""

    def __init__(self, changes: list[Change]) -> None:
        super().__init__("\n".join(["This weakens the protection of this lab's patients.", *map(str, changes)]))
        self.changes = changes


def change_policy(home: LabHome, typed: Mapping[str, str], confirmed: bool = False) -> list[Change]:
    """Sets keys to what was typed for them, all or none, and returns what changed."""
    with FileLock(home.folder / "policy.lock"):
        before = home.settings()
        asked = {(setting := _setting(key)): setting.parse(text) for key, text in typed.items()}
        tree = before.model_dump()
        for setting, value in asked.items():
            reduce(operator.getitem, setting.path[:-1], tree)[setting.key] = value
        after = validated(LabSettings, tree)
        changes = [_change(each, before, after) for each in asked if each.value(before) != each.value(after)]
        for place in (change.setting.value(after) for change in changes if change.setting.key in PLACES):
            if place and not place.exists():
                raise UserError(f"{place} does not exist.")
        if not (after.data.root or after.data.manifest):
            raise UserError("The lab needs its images: root and manifest cannot both be empty.")
        if not confirmed and (weaker := [change for change in changes if change.weakens]):
            raise Unconfirmed(weaker)
        if changes:
            _rewrite(home.policy_file.resolve(), [change.setting for change in changes], after)
        return changes


def _setting(key: str) -> Setting:
    known = policy_settings()
    if (setting := known.get(name := key.rpartition(".")[2])) and key in (name, ".".join(setting.path)):
        return setting
    hint = did_you_mean(name, known) or " `fedsmear lab policy` lists them."
    raise UserError(f"The policy has no setting {brief(key)} that can be changed.{hint}")


def _change(setting: Setting, before: LabSettings, after: LabSettings) -> Change:
    weakens = WEAKENS.get(setting.key, lambda *_: setting.path[0] == "policy")
    return Change(
        setting, setting.text(before), setting.text(after), weakens(setting.value(before), setting.value(after))
    )


def _rewrite(file: Path, settings: list[Setting], after: LabSettings) -> None:
    """Edits the values in place, and checks that the file then says just what was meant."""
    try:
        text, values = file.read_bytes().decode(), after.model_dump(mode="json")
        for setting in settings:
            text = with_value(text, setting.path, reduce(operator.getitem, setting.path, values))
        faithful = LabSettings.model_validate(parse_yaml(text, file)) == after
    except (UserError, yaml.YAMLError, *WRONG_SHAPE):
        faithful = False
    if not faithful:
        raise UserError(f"Nothing was changed: {file} has aliases, or is not UTF-8. Make this change in an editor.")
    write_atomically(file, text.encode(), file.stat().st_mode & 0o777)
