"""The whole fused classifier as one torch module, which can be traced: backbones, heads, temperatures and weights."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from fedsmear.fusion.histograms import FLOOR
from fedsmear.heads import dense, forest, summaries
from fedsmear.heads.fitted import Fitted, Model
from fedsmear.models.members import Backbone, Ensemble, Head


class FusedGraph(nn.Module):
    def __init__(self, blend: Ensemble) -> None:
        super().__init__()
        self._parts = [(weight, member) for weight, member in zip(blend.weights, blend.members, strict=True) if weight]
        self._backbones = Ensemble("", [member for _, member in self._parts], ()).backbones
        self.networks = nn.ModuleList(backbone.network for backbone in self._backbones)
        self.heads = nn.ModuleList(
            _HeadGraph(each.fitted) if isinstance(each, Head) else nn.Identity() for _, each in self._parts
        )

    def forward(self, pixels: Tensor) -> Tensor:
        features, parts = {backbone.name: _features(backbone, pixels) for backbone in self._backbones}, []
        for (weight, member), head in zip(self._parts, self.heads, strict=True):
            backbone = member.backbone if isinstance(member, Head) else member
            own = features[backbone.name]
            views = head(own) if isinstance(member, Head) else backbone.network.head(own).softmax(1)
            mean = views.reshape(8 if backbone.tta else 1, -1, views.shape[1]).mean(0)
            parts.append(weight * (mean.clamp(min=FLOOR).log() / member.temperature).softmax(1))
        return torch.stack(parts).sum(0)


def _features(backbone: Backbone, pixels: Tensor) -> Tensor:
    network = backbone.network
    images = network.standardise_tensor(pixels)
    if backbone.tta:
        images = torch.cat(
            [side.flip(axes) if axes else side for side in (images, images.mT) for axes in ((), (2,), (3,), (2, 3))]
        )
    return network.norm(network.pool(network.feature_map(images)))


class _HeadGraph(nn.Module):
    def __init__(self, fitted: Fitted) -> None:
        super().__init__()
        self._fitted = fitted
        for name, array in (vars(fitted.scaler) | vars(fitted.model)).items():
            self.register_buffer(
                name, torch.tensor(array, dtype=torch.int64 if array.dtype.kind in "iu" else torch.float32)
            )
        model = fitted.model
        self._depth = _depth(model) if isinstance(model, forest.Forest) else 0

    def forward(self, features: Tensor) -> Tensor:
        own, scaler = self.get_buffer, self._fitted.scaler
        if scaler.unit_length[0]:
            features = features / features.norm(dim=1, keepdim=True).clamp(min=1e-12)
        inputs = (features - own("mean")) / own("scale")
        return self._probabilities(
            self._fitted.model, inputs @ own("projection") if scaler.projection.size else inputs, own
        )

    def _probabilities(self, model: Model, inputs: Tensor, own: Callable[[str], Tensor]) -> Tensor:
        def affine(rows: Tensor, name: str) -> Tensor:
            return rows @ own(name)[:-1] + own(name)[-1]

        match model:
            case dense.Linear():
                return affine(inputs, "weights").softmax(1)
            case dense.Perceptron():
                return affine(affine(inputs, "hidden").tanh(), "weights").softmax(1)
            case dense.KernelMachine():
                return (
                    2 * affine(affine(inputs, "waves").cos() * (2 / model.waves.shape[1]) ** 0.5, "weights")
                ).softmax(1)
            case summaries.Gaussians():
                misfits = ((inputs[:, None] - own("means")) ** 2 / own("variances") + own("variances").log()).sum(2)
                priors = torch.tensor(np.log(np.maximum(model.priors, 1e-300)), dtype=torch.float32)
                return ((priors - misfits / 2) / model.means.shape[1] ** 0.5).softmax(1)
            case summaries.Prototypes():
                if not len(model.centres):
                    return (0 * inputs[:, :1] + torch.zeros(model.votes.shape[1])).softmax(1)
                squares = ((inputs[:, None] - own("centres")) ** 2).sum(2)
                nearness, nearest = (-squares).topk(min(int(model.neighbours[0]), len(model.centres)), dim=1)
                closeness = (-nearness).clamp(min=1e-12).rsqrt()
                votes = (own("votes")[nearest] * (closeness / closeness.sum(1, keepdim=True))[..., None]).sum(1)
                return _shares(votes + summaries.LEAST_VOTE)
        nodes = own("roots").expand(inputs.shape[0], -1)
        for _ in range(self._depth):  # every tree takes a step at once, and a row that is at a leaf stays
            left, right = own("left")[nodes], inputs.gather(1, own("feature")[nodes]) >= own("threshold")[nodes]
            nodes = torch.where(left == forest.LEAF, nodes, left + right.long())
        scores = own("base") + own("value")[nodes].sum(1)
        return (
            _shares(scores / len(model.roots) + forest.LEAST_VOTE)
            if isinstance(model, forest.VotingForest)
            else scores.softmax(1)
        )


def _shares(votes: Tensor) -> Tensor:
    return votes / votes.sum(1, keepdim=True)


def _depth(trees: forest.Forest) -> int:
    nodes, depth = trees.roots, 0
    while len(inner := trees.left[nodes][trees.left[nodes] != forest.LEAF]):
        nodes, depth = np.concatenate([inner, inner + 1]), depth + 1
    return depth
