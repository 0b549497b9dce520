"""A user's own `nn.Module` as a network's body and head. Only its weights are stored, never its code."""

import hashlib
import inspect
import re
import zlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsmear import plugins
from fedsmear.errors import UserError, brief
from fedsmear.models.architecture import Architecture
from fedsmear.models.cpu_kernels import as_written
from fedsmear.models.generators import seeded
from fedsmear.progress import say
from fedsmear.seeds import derive_seed
from fedsmear.user_code import blamed, mistake

Shape = tuple[int, int, int]  # channels, height and width
CLASS_ARGUMENTS = ("num_classes", "n_classes", "classes")
PROBE_IMAGES = 3
_TAPPED = ContextVar[list[Tensor]]("tapped")


class _Tap(nn.Module):
    """Stands where the last layer stood, and notes what it takes. The rest of the pass runs on zeros."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features

    def forward(self, features: Tensor) -> Tensor:
        _TAPPED.get().append(features)
        return features.new_zeros(features.shape[0], self.out_features)


class _Pooled(nn.Module):
    """One vector for each image, from whatever a feature extractor returns."""

    def forward(self, output: Any) -> Tensor:
        features = _tensors(output)[0]
        if features.ndim == 3:  # tokens
            return features.mean(1)
        return features.flatten(2).mean(2) if features.ndim > 3 else features.reshape(features.shape[0], -1)


class OwnBody(nn.Module):
    """The module up to its last layer, with the methods of a timm model."""

    def __init__(self, module: nn.Module, last: str, shape: Shape) -> None:
        super().__init__()
        module.set_submodule(last, _Tap(module.get_submodule(last)))  # type: ignore[arg-type]
        self.own, self.last, self.shape, self._draws = module, last, shape, True

    def forward_features(self, images: Tensor) -> Tensor:
        """What the last layer takes. Dropout is seeded by the batch, so that a run repeats."""
        images = _shaped(images, self.shape)
        if not (self.training and self._draws):
            return self._features(images)
        with seeded(zlib.crc32(images.detach().cpu().numpy().tobytes()), images.device):
            before = torch.get_rng_state()
            features = self._features(images)
            self._draws = not (images.is_cpu and torch.equal(before, torch.get_rng_state()))
        return features

    def _features(self, images: Tensor) -> Tensor:
        token = _TAPPED.set(tapped := list[Tensor]())
        try:
            with as_written(), blamed(f"The model {type(self.own).__name__}", self.own):
                self.own(images)
        finally:
            _TAPPED.reset(token)
        if len(tapped) != 1:
            raise UserError(f"The model's forward must call its last layer, {self.last}, once for each batch.")
        return tapped[0]

    def forward_head(self, features: Tensor) -> Tensor:
        """They are pooled already."""
        return features

    def whole(self, head: nn.Module) -> nn.Module:
        """A copy of the user's module, with `head` as its last layer."""
        module = deepcopy(self.own)
        module.set_submodule(self.last, deepcopy(head))
        return module.eval()


class OwnModel:
    """What `model=` was given: a module, of which it keeps a copy, or a factory."""

    def __init__(self, source: Any) -> None:
        if not callable(source):
            hint = " Name a built-in network in backbones=." * isinstance(source, str)
            raise UserError(f"model= takes an nn.Module or a function that makes one, not {brief(repr(source))}.{hint}")
        self.title = getattr(getattr(source, "func", source), "__name__", type(source).__name__).strip("<>")
        self._source = self._copy(source) if isinstance(source, nn.Module) else source
        self._made: dict[tuple[int, int], nn.Module] = {}

    def parts(self, classes: int, seed: int, shape: Shape, tell: bool = False) -> tuple[OwnBody, nn.Linear]:
        """A new body and head, with their starting weights. Raises what the module raises on images of this shape."""
        with seeded(derive_seed(seed, "start")), torch.inference_mode(False):
            module = self._copy(self._original(classes, seed)).eval()
            torch.default_generator.manual_seed(derive_seed(seed, "head"))
            images = torch.rand(PROBE_IMAGES, *shape)
            if (last := _last_layer(module, images, classes)) is None:
                module, last = _with_head(module, images, classes), "head"
            old: Any = module.get_submodule(last)
            head = nn.Linear(old.in_features, classes)
            nn.init.zeros_(head.bias)
            if old.out_features == classes:
                head.weight, head.bias = old.weight, head.bias if old.bias is None else old.bias
            elif tell:
                say(f"{self.title}'s last layer has {old.out_features} outputs. One for {classes} classes replaces it.")
            return OwnBody(module, last, shape), head

    def _original(self, classes: int, seed: int) -> nn.Module:
        """A factory is called once for a seed, so that all labs have the same random constants."""
        if isinstance(self._source, nn.Module):
            return self._source
        if (classes, seed) not in self._made:
            try:
                made = _with_classes(self._source, classes)()
            except Exception as error:
                raise mistake(
                    self.title, f"could not make a model ({described(error)}).", self._source, error
                ) from error
            if not isinstance(made, nn.Module):
                raise UserError(f"{self.title} returned {brief(repr(made))}, and no nn.Module.")
            self._made[classes, seed] = self._copy(made)
        return self._made[classes, seed]

    def _copy(self, module: nn.Module) -> nn.Module:
        module = module.module if isinstance(module, nn.DataParallel) else getattr(module, "_orig_mod", module)
        try:
            return deepcopy(module).to("cpu", torch.float32)
        except Exception as error:
            raise UserError(f"Each lab gets a copy of {self.title}, which failed ({described(error)}).") from error


def own_parts(architecture: Architecture) -> tuple[OwnBody, nn.Linear]:
    """The body and head of the lent model that an architecture names."""
    name, own = architecture.backbone, architecture.own
    assert own
    plugins.check_lent("backbones", name)
    other = f"This is not the module that the run had as {name.removeprefix(plugins.OWN)}"
    try:
        body, head = plugins.lent("backbones")[name].parts(architecture.classes, own.seed, own.shape)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{other} ({described(error)}).") from error
    if layout_of(body) != own.layout:
        raise UserError(f"{other}: its layers differ.")
    return body, head


def layout_of(body: OwnBody) -> str:
    """A digest of the kinds of a module's layers, and of the names and shapes of its weights."""
    kinds = [(name, type(each).__name__) for name, each in body.own.named_modules() if name]
    shapes = [(name, [*getattr(value, "shape", ())]) for name, value in body.state_dict().items()]
    return hashlib.sha256(repr((kinds, shapes)).encode()).hexdigest()[:16]


def short_name(name: str) -> str:
    """A name in a network, as timm or the user's own module has it."""
    return re.sub(r"^backbone\.(own\.(own_extractor\.)?)?", "", name)


def described(error: Exception) -> str:
    """An error of the user's code, on one line."""
    return f"{type(error).__name__}: {brief(error, 160)}"


def _with_classes(factory: Callable[..., Any], classes: int) -> Callable[[], Any]:
    parameters = inspect.signature(factory).parameters
    if named := [name for name in CLASS_ARGUMENTS if name in parameters]:
        return partial(factory, **{named[0]: classes})
    free = [each for each in parameters.values() if each.default is each.empty and each.kind < each.VAR_POSITIONAL]
    return partial(factory, classes) if free else factory


def _shaped(images: Tensor, shape: Shape) -> Tensor:
    """The images as the module takes them, in a tensor of its own that `.view` and in-place steps can use."""
    channels, *sides = shape
    images = images.mean(1, keepdim=True) if channels == 1 else images
    if list(images.shape[2:]) != sides:
        images = functional.interpolate(images, sides, mode="bilinear")
    return images.clone(memory_format=torch.contiguous_format)


def _tensors(output: Any) -> list[Tensor]:
    if isinstance(output, Mapping | tuple | list):
        return [
            each for part in (output.values() if isinstance(output, Mapping) else output) for each in _tensors(part)
        ]
    return [output] if isinstance(output, Tensor) else []


@torch.no_grad()
def _last_layer(module: nn.Module, images: Tensor, classes: int) -> str | None:
    """The name of the Linear layer whose output the module returns, if it can stand alone."""
    calls: list[tuple[str, Tensor]] = []

    def note(name: str, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        calls.append((name, output.clone()))

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            if name and isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        outputs = _tensors(module(images.clone()))
    if not outputs or outputs[0].shape[:1] != images.shape[:1]:
        raise ValueError("it must return a tensor with a row for each image")
    weights = [id(weight) for _, weight in module.named_parameters(remove_duplicate=False)]

    def is_last(name: str, logits: Tensor) -> bool:
        layer = module.get_submodule(name)
        alone = weights.count(id(layer.weight)) == [each for each, _ in calls].count(name) == 1
        if not alone or type(layer) is not nn.Linear or logits.shape[:-1] != images.shape[:1]:
            return False
        forms = [logits, logits.log_softmax(1), logits.softmax(1), *[logits.sigmoid()] * (logits.shape[1] <= classes)]
        alike = (each.float().view_as(logits) for each in outputs if each.numel() == logits.numel())
        return any(torch.allclose(each, form, atol=1e-6) for each in alike for form in forms)

    found = [
        (logits.shape[-1] == classes, place) for place, (name, logits) in enumerate(calls) if is_last(name, logits)
    ]
    return calls[max(found)[1]][0] if found else None


@torch.no_grad()
def _with_head(module: nn.Module, images: Tensor, classes: int) -> nn.Module:
    """What already gives one number for each class starts with a head that changes nothing."""
    head = nn.Linear(_Pooled()(module(images.clone())).shape[1], classes)
    if head.in_features == classes:
        nn.init.eye_(head.weight)
        nn.init.zeros_(head.bias)
    return nn.Sequential(OrderedDict(own_extractor=module, pool=_Pooled(), head=head)).eval()
