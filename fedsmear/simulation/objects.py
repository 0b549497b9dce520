"""A call's Python objects. Each is lent under a name for as long as the call lasts, and settings name it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

from fedsmear import plugins
from fedsmear.configs import compose
from fedsmear.configs.compose import Defaults, DefaultsWithoutPreset, Words
from fedsmear.configs.federation import StrategySettings
from fedsmear.configs.hooks import KINDS, HookSettings
from fedsmear.configs.schema import Settings
from fedsmear.configs.validation import known_keys, validated
from fedsmear.data.arrays import NAME, Data, is_path, lent_data
from fedsmear.errors import UserError, brief, did_you_mean
from fedsmear.hooks.given import lend_hooks
from fedsmear.models.recall import matched, own_models, recalled
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.task import model_of
from fedsmear.runfolder import RunFolder
from fedsmear.simulation.sameness import TRAINING, check_resumable, watching
from fedsmear.strategies import BUILT_IN, FedAvg

Loan = tuple[dict[str, Any], dict[str, Any] | list[Words]]  # objects by their names, and the settings that name them
# A user's module gets its images as they were given, and trains as it would in a plain loop.
FOR_A_MODULE = {
    "pretrained": True,
    "image.colour": "plain",
    "image.views": [],
    "train.freeze_batch_norm": False,
    "train.mixed_precision": False,
    "privacy.head_rounds": 2,
    "privacy.finetune_rounds": 100,
    "privacy.finetune_lr": 2.0,
}
FROM_SCRATCH = {
    "strategy.name": "fedavg",
    "augment.enabled": False,
    "train.rounds": 20,
    "train.local_epochs": 1,
    "train.min_steps": 16,
    "train.patience": None,  # from scratch, the loss may stand still at first
    "train.lr": 3e-3,
}


@contextmanager
def given(*overrides: Words, settings: Words | None = None, **objects: Any) -> Iterator[list[Words]]:
    """Lends the objects that a function of the API got as keywords. Yields its words, and those that name them."""
    words = [*overrides, *([] if settings is None else [settings])]
    with ExitStack() as stack:
        for keyword, value in sorted(objects.items()):  # the model's defaults follow from the data
            if value is None:
                continue
            if keyword not in LENDERS:
                hint = f" Give it as hooks=fedsmear.Hooks({keyword}=...)." * (keyword in (*KINDS, "optimizer"))
                hint = hint or did_you_mean(keyword, LENDERS) or ' A setting goes in as settings={"train.rounds": 5}.'
                raise UserError(f"There is no argument {keyword}.{hint}")
            kind, lend = LENDERS[keyword]
            named, changes = lend(value)
            stack.enter_context(plugins.lending(kind, named))
            stack.enter_context(watching(_by_role(keyword, value, named)))
            if keyword == "model" and "backbones" in compose.changes_in(words):
                raise UserError("model= takes the place of backbones. Drop one of the two.")
            words += changes if isinstance(changes, list) else [changes]
            if named and compose.changes_in(words).get("runtime") == "ray":
                raise UserError(f"{keyword}= stays in this process, so it cannot go with runtime=ray. Drop either.")
        yield words


def settings_apart(keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords that are settings, such as `out` and `seed`, and the rest."""
    names = {key.partition(".")[0] for key in known_keys(Settings)} - LENDERS.keys()
    settings = {name: value for name, value in keywords.items() if name in names}
    return settings, {name: value for name, value in keywords.items() if name not in names}


def _by_role(keyword: str, value: Any, named: dict[str, Any]) -> dict[str, Any]:
    """What settings do not describe, and so needs a fingerprint."""
    if keyword == "hooks":
        return {name.rpartition("-")[2]: hook for name, hook in named.items()}
    return {keyword: named[NAME].fingerprint() if keyword == "data" else value} if named else {}


@contextmanager
def given_again(folder: RunFolder, model: Any = None, **objects: Any) -> Iterator[None]:
    """Lends a stored run the objects that it began with. Its own settings name them."""
    with given(**objects) as words, ExitStack() as stack:
        if objects.get("hooks") is not None:
            _check_same_hooks(folder, words)
        check_resumable(folder, TRAINING)
        if model is not None or objects.get("data") is not None:
            stored = compose.settings(f"config={folder.config}")
            if objects.get("data") is not None and not stored.data.arrays:
                raise UserError(f"{folder.path} read its images from files. Drop data=.")
            if model is not None:
                stack.enter_context(watching({"model": model}))
                stack.enter_context(
                    plugins.lending("backbones", matched(model, [own.name for own in stored.backbones]))
                )
        with recalled(folder.path / "model"):
            yield


def _check_same_hooks(folder: RunFolder, words: list[Words]) -> None:
    stored = compose.settings(f"config={folder.config}").hooks
    changes = compose.changes_in(words).items()
    named = {key.removeprefix("hooks."): value for key, value in changes if key.startswith("hooks.")}
    again = validated(HookSettings, named)
    for kind in sorted(again.model_fields_set):
        if getattr(again, kind) != getattr(stored, kind):
            raise UserError(
                f"{folder.path} did not begin with this {kind} hook. Pass those that it began with, or start a new run."
            )


def check_objects(plan: Plan) -> None:
    """Raises unless this call has the strategy, the hooks and the modules that a stopped run began with."""
    plugins.check_lent("strategies", plan.settings.strategy.name)
    for _, name in plan.settings.hooks.named():
        plugins.check_lent("hooks", name)
    for member, backbone in enumerate(plan.backbones):
        if backbone.name.startswith(plugins.OWN):
            model_of(plan, member)


def _data(given: Any) -> Loan:
    if is_path(given):
        return {}, {"data.root": given}
    data = Data.of(given)
    return {NAME: data}, [{"data.arrays": True}, *data.defaults()]


def _model(model: Any) -> Loan:
    models, side = own_models(model), lent_data().side if plugins.lent("data") else None
    defaults = Defaults(FOR_A_MODULE | ({"image.size": side} if side else {}))
    return models, [{"backbones": list(models)}, DefaultsWithoutPreset(FROM_SCRATCH), defaults]


def _strategy(strategy: Any) -> Loan:
    if isinstance(strategy, str):
        return {}, {"strategy": strategy}
    if isinstance(strategy, type) and issubclass(strategy, FedAvg):
        raise UserError(f"strategy= takes an instance. Write {strategy.__name__}(), with its arguments.")
    if not isinstance(strategy, FedAvg):
        raise UserError(
            f"strategy= takes an instance of a subclass of fedsmear.strategies.FedAvg, not {brief(repr(strategy))}."
        )
    own = getattr(strategy, "settings", None)
    changes = own.model_dump(exclude_unset=True) if isinstance(own, StrategySettings) else {}
    if name := next((name for name, kind in BUILT_IN.items() if type(strategy) is kind), None):
        return {}, {"strategy": changes | {"name": name}}
    try:
        original = deepcopy(strategy)
    except Exception as error:
        raise UserError(f"Each lab gets a copy of the strategy, and it cannot be copied ({brief(error)}).") from error

    def fresh(settings: StrategySettings) -> FedAvg:
        copy = deepcopy(original)
        if own is None or isinstance(own, StrategySettings):
            copy.settings = settings
        return copy

    name = plugins.own_name(type(strategy).__name__)
    return {name: fresh}, {"strategy": changes | {"name": name}}


LENDERS: dict[str, tuple[plugins.Kind, Callable[[Any], Loan]]] = {
    "data": ("data", _data),
    "model": ("backbones", _model),
    "strategy": ("strategies", _strategy),
    "hooks": ("hooks", lend_hooks),
}
