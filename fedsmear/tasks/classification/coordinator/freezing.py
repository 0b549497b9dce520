"""From `train.freeze`, `train.lora` and a model's own frozen parameters to the part of a network that trains."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np
from torch import nn

from fedsmear.configs.schema import StudySettings
from fedsmear.errors import UserError, brief, did_you_mean, some
from fedsmear.models.lora import can_adapt, draw_all
from fedsmear.models.network import Network
from fedsmear.models.own import short_name
from fedsmear.models.part import frozen_weights, restrict
from fedsmear.privacy.gradients import trainable
from fedsmear.progress import say
from fedsmear.protocol.part import Part, digest_of
from fedsmear.seeds import derive_seed

BACKBONE, HEAD = "backbone.", "head."
MOST_LISTED = 24
FIRST_CONVOLUTION = "conv1"  # as ResNets call it


def _names(pattern: str, name: str, anywhere: bool = False) -> bool:
    """Whether a pattern gives a name or a module above it, as timm or as a bundle writes it, or `anywhere` in it."""
    spellings = (name, short_name(name))
    return any(fnmatchcase(f"{'.' * anywhere}{each}.", f"{'*.' * anywhere}{pattern}.*") for each in spellings)


@dataclass(frozen=True)
class Lookup:
    """One name that a setting gives, and those that one backbone has for it to match."""

    setting: str
    pattern: str
    backbone: str
    names: list[str]
    anywhere: bool
    note: str = ""  # for the user

    @property
    def found(self) -> set[str]:
        """The names that it matches."""
        return {name for name in self.names if _names(self.pattern, name, self.anywhere)}

    def choices(self) -> str:
        """What the user could have written: the layers' last names, or the level at which the pattern goes astray."""
        paths = [short_name(name).split(".") for name in self.names if name.startswith(BACKBONE)]
        wanted, depth = self.pattern.removeprefix(BACKBONE).split("."), 0
        while below := [path for path in paths if path[: depth + 1] == wanted[: depth + 1] and len(path) > depth + 1]:
            paths, depth = below, depth + 1
        shown = list(dict.fromkeys(_last(path) if self.anywhere else ".".join(path[: depth + 1]) for path in paths))
        return f"{self.backbone} has {some(shown, MOST_LISTED) or 'none'}.{did_you_mean(self.pattern, shown)}"


def _last(path: list[str]) -> str:
    return ".".join(path[-2:]) if path[-1].isdigit() else path[-1]


def check_names(lookups: Sequence[Lookup]) -> None:
    """Backbones differ, so a name need only be in one of a study's. The user is told of those that lack it."""
    for note in dict.fromkeys(each.note for each in lookups if each.note):
        say(note)
    for setting, pattern in dict.fromkeys((each.setting, each.pattern) for each in lookups):
        own = [each for each in lookups if (each.setting, each.pattern) == (setting, pattern)]
        lacking = {each.backbone: each for each in own if not each.found}
        if not any(each.found for each in own):
            choices = " ".join(each.choices() for each in lacking.values())
            what = "layer that LoRA can adapt" if own[0].anywhere else "layer"
            raise UserError(f"{setting}: there is no {what} called {brief(pattern)}.\n{choices}")
        if lacking:
            say(f"{setting}: {brief(pattern)} matches nothing in {some(list(lacking))}.")


def trains_a_part(network: Network, settings: StudySettings) -> bool:
    """Whether to keep the frozen weights apart. With a backbone's `frozen:` alone they travel, unless to be noised."""
    has_frozen = not all(parameter.requires_grad for parameter in network.parameters())
    is_noised = settings.private and settings.privacy.finetune_rounds > 0
    return settings.train.is_partial or (has_frozen and (is_noised or not network.architecture.frozen))


def split_off(
    network: Network, label: str, settings: StudySettings, keeps_statistics: bool, lookups: list[Lookup]
) -> tuple[Part, np.ndarray]:
    """Restricts a network to what trains. Returns that part and the frozen weights, and adds to `lookups`."""
    lora = settings.train.lora
    lookups += (named := [_freeze(network, label, pattern) for pattern in settings.train.freeze])
    if settings.private:
        _freeze_what_dp_cannot_move(network, settings.privacy.finetune_rounds > 0)
    adapted = _adapted(network, label, settings, lookups) if lora.rank else []
    learns_statistics = not (keeps_statistics or settings.private)
    for module in network.backbone.modules() if lora.rank else ():
        if not (learns_statistics and hasattr(module, "running_mean")):
            _stop(module.parameters(recurse=False))
    trained = [name for name, own in network.named_parameters(remove_duplicate=False) if own.requires_grad]
    trained += _statistics(network, {name for each in named for name in each.found}) if learns_statistics else []
    restrict(network, trained, adapted, lora.rank)
    draw_all(network, lora.scale, derive_seed(settings.seed, "lora", label))
    frozen = frozen_weights(network)
    sizes = {"whole": network.whole, "frozen": len(frozen), "digest": digest_of(frozen)}
    return Part.model_validate({"trained": trained, "adapted": adapted, "rank": lora.rank} | sizes), frozen


def _stop(parameters: Iterable[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.requires_grad_(False)


def _freeze(network: Network, label: str, pattern: str) -> Lookup:
    """Freezes what one pattern matches, except in the head, which always trains."""
    lookup = Lookup("train.freeze", pattern, label, list(network.state_dict()), anywhere=False)
    convolutions = (name for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d))
    if pattern == FIRST_CONVOLUTION and not lookup.found and (first := next(convolutions, None)):
        note = f"train.freeze: {label} has no {pattern}, so its first convolution is frozen: {short_name(first)}."
        lookup = replace(lookup, pattern=first, note=note)
    parameters, found = dict(network.named_parameters(remove_duplicate=False)), lookup.found
    if found and all(name.startswith(HEAD) for name in found):
        raise UserError(f"train.freeze: the head must train. Drop {brief(pattern)}.")
    if found >= parameters.keys():
        raise UserError("train.freeze leaves nothing to train. For the head alone, write train.freeze=[backbone].")
    _stop(own for name, own in parameters.items() if name in found and not name.startswith(HEAD))
    return lookup


def _freeze_what_dp_cannot_move(network: Network, finetunes: bool) -> None:
    parameters = list(network.parameters())
    if not finetunes:
        return _stop(set(parameters) - set(network.head.parameters()))
    moved, ends = trainable(network, network.blank_image()), np.cumsum([each.numel() for each in parameters])
    return _stop(each for each, end in zip(parameters, ends, strict=True) if not moved[end - 1])


def _adapted(network: Network, label: str, settings: StudySettings, lookups: list[Lookup]) -> list[str]:
    """The layers that get LoRA. Two that share a weight could not both have their change merged into it."""
    layers = dict(network.backbone.named_modules(prefix=BACKBONE.rstrip(".")))
    owners = Counter(own for layer in layers.values() for own in layer.parameters(recurse=False))
    able = [name for name, layer in layers.items() if can_adapt(layer) and owners[layer.weight] == 1]
    if not able:
        raise UserError(f"{label} has no linear layer or convolution left for LoRA. Freeze less, or drop train.lora.")
    named = [Lookup("train.lora.targets", each, label, able, anywhere=True) for each in settings.train.lora.targets]
    lookups += named
    found = {name for each in named for name in each.found}
    return [name for name in able if name in found or not named]


def _statistics(network: Network, named: set[str]) -> list[str]:
    """The buffers that still change: those of layers that are neither frozen nor named."""
    stored, names = network.state_dict(), list[str]()
    for prefix, layer in network.named_modules():
        parameters = list(layer.parameters(recurse=False))
        if not parameters or any(each.requires_grad for each in parameters):
            names += [name for name, own in layer.named_buffers(prefix, False) if own.is_floating_point()]
    return [name for name in names if name in stored and name not in named]
