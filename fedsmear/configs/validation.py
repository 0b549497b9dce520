"""Settings from a dict or a file, checked against their schema, with each slip in a user's words."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fedsmear.configs.description import Description
from fedsmear.documents import parse_yaml
from fedsmear.errors import UserError, brief, did_you_mean
from fedsmear.files import check_format

Model = TypeVar("Model", bound=BaseModel)


def validated(schema: type[Model], tree: dict[str, Any], file: Path | None = None) -> Model:
    """`tree` as a `schema`, or a UserError that names the first wrong key."""
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise UserError((f"{file}: " if file else "") + _explain(error, schema)) from error


def read_settings(schema: type[Model], file: Path, newest: int) -> Model:
    """Reads a YAML file that people edit. Its format is checked first, since a later one may have other keys."""
    tree = read_tree(file)
    if isinstance(tree.get("format"), int):
        check_format(file, tree["format"], newest)
    return validated(schema, tree, file)


def read_tree(path: Path) -> dict[str, Any]:
    """The `key: value` lines of a YAML file."""
    try:
        tree = parse_yaml(path.read_bytes(), path)
    except OSError as error:
        raise UserError(f"Cannot read the settings in {path}: {error.strerror}.") from error
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold `key: value` lines, like a run's config.yaml.")
    return tree


def known_keys(model: type[BaseModel]) -> Iterator[str]:
    """Every dotted key of a schema."""
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from (f"{name}.{key}" for key in known_keys(field.annotation))
        else:
            yield name


def _explain(error: ValidationError, schema: type[BaseModel]) -> str:
    first = error.errors()[0]
    key, value = ".".join(str(part) for part in first["loc"]), first["input"]
    if first["type"] == "extra_forbidden":
        while isinstance(value, dict) and value:
            part, value = next(iter(value.items()))
            key = f"{key}.{part}"
        return f"There is no setting {brief(key)}.{did_you_mean(brief(key), known_keys(schema))}"
    reason = first["msg"].removeprefix("Value error, ")
    setting = key if isinstance(value, dict | list) or key in Description.model_fields else f"{key}={brief(value)}"
    if first["type"] == "less_than_equal":
        most = f"{first['ctx']['le']:,}".removesuffix(".0")
        reason = f"it can be at most {most}. Lower it"
    return f"{setting}: {reason}." if key else f"{reason}."
