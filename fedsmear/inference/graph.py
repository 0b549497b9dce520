"""The whole fused classifier as one torch module, which can be traced: backbones, heads, temperatures and weights."""

import torch
from torch import Tensor, nn

from fedsmear.fusion.histograms import FLOOR
from fedsmear.models.members import Backbone, Ensemble, Head


class FusedGraph(nn.Module):
    """An ensemble's members of non-zero weight, from pixels to fused probabilities."""

    def __init__(self, ensemble: Ensemble) -> None:
        super().__init__()
        self._parts = [part for part in zip(ensemble.weights, ensemble.members, strict=True) if part[0]]
        self._backbones = Ensemble("", [member for _, member in self._parts], ()).backbones
        self.networks = nn.ModuleList(backbone.network for backbone in self._backbones)

    def forward(self, pixels: Tensor) -> Tensor:
        """Probabilities (images, classes) for uint8 pixels (images, size, size, 3)."""
        features, parts = {backbone.name: _features(backbone, pixels) for backbone in self._backbones}, []
        for weight, member in self._parts:
            backbone = member.backbone if isinstance(member, Head) else member
            own = features[backbone.name]
            views = member.fitted.forward(own) if isinstance(member, Head) else backbone.network.head(own).softmax(1)
            mean = views.reshape(-1, pixels.shape[0], views.shape[1]).mean(0)
            parts.append(weight * (mean.clamp(min=FLOOR).log() / member.temperature).softmax(1))
        return torch.stack(parts).sum(0)


def _features(backbone: Backbone, pixels: Tensor) -> Tensor:
    network = backbone.network
    return network.norm(network.pool(network.feature_map(torch.cat(network.views(pixels, backbone.tta)))))
