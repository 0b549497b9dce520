"""The drift reference of a private study: a noised mean, what axes the noise leaves, and one noised spread.

Made-up images give a first guess at the mean, the scale of the features, and the directions in which images of any kind
vary most. As in CoinPress (Biswas et al. 2020), each draw of the mean is clipped about the one before, more tightly.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch.nn import functional

from fedsmear.arrays import Arrays
from fedsmear.models.drift import AXES, WIDTH, DriftReference, folded
from fedsmear.models.network import Network

UNIT = 1.5  # of length, as a multiple of the made-up images' spread. Real ones vary about so much
RADII = (2.0, 1.0, 0.45)  # at which a unit's offset is clipped, in each draw of the mean
REACH = 2.0  # at which the logarithm of its squared distance is clipped
SATURATED = 0.9  # of the reach. A spread that may be above this may be any size
CAUTION = 1.0  # standard deviations of its noise, which are added to the spread
NOISE_EDGE = 1.15 * np.sqrt(2 * WIDTH)  # in standard deviations: pure noise seldom has a larger eigenvalue (Wigner)
TAIL = 5.0  # few ordinary images lie farther, in squared distance, than this many typical ones


def made_up_features(network: Network) -> np.ndarray:
    """The folded early features of blotches that are always the same: coarse and fine, faint and dense."""
    generator, size, features = torch.Generator().manual_seed(0), network.architecture.image.size, []
    for side in (4, 8, 16, 32):
        grey, tint = (torch.randn(32, channels, side, side, generator=generator) for channels in (1, 3))
        strength = 0.003 * 20 ** torch.rand(32, 1, 1, 1, generator=generator)
        density = strength * functional.interpolate(0.9 * grey + 0.3 * tint, size, mode="bicubic") ** 3
        features.append(network.early((170 * torch.exp(-density)).clamp(max=255).byte().permute(0, 2, 3, 1).numpy()))
    return folded(np.concatenate(features))


def offsets(features: np.ndarray, frame: Arrays) -> np.ndarray:
    """Where folded features (images, WIDTH) lie in a frame that was attached to a request."""
    return np.asarray((features - frame["centre"]) @ frame["whitening"])


@dataclass(frozen=True)
class Frame:
    """A guess at the mean features, and the matrix that turns an offset from it into a length."""

    centre: np.ndarray
    whitening: np.ndarray
    noise: float = 0  # the expected squared length of the noise in the centre

    @classmethod
    def of(cls, made_up: np.ndarray) -> Self:
        """The frame in which these features have a mean of 0 and a spread of 1 / UNIT."""
        variances, axes = np.linalg.eigh(np.cov(made_up.T, bias=True) + 1e-12 * np.eye(WIDTH))
        damped = variances + variances.mean()  # only the directions that vary more than most count for less
        return cls(made_up.mean(axis=0), axes / (UNIT * np.sqrt(damped * np.sum(variances / damped))) @ axes.T)

    def arrays(self) -> Arrays:
        """What a lab needs of it."""
        return {"centre": self.centre, "whitening": self.whitening}

    def moved(self, offset: np.ndarray, deviation: float) -> Self:
        """The frame about a mean offset, which has this noise on each number. It moves less the more that is noise."""
        noise = WIDTH * deviation**2
        trust = 1 - noise / max(offset @ offset, noise)
        centre = self.centre + np.linalg.solve(self.whitening.T, trust * offset)
        return replace(self, centre=centre, noise=trust**2 * noise)

    def flattened(self, squares: np.ndarray, deviation: float) -> Self:
        """The frame in which the leading axes count no more than other directions, if they stand out from the noise.

        `squares` is the mean outer product of the offsets at unit length, with this noise on each number.
        """
        shares, axes = np.linalg.eigh((squares + squares.T) / 2)
        shares[:-AXES] = 0
        clear = shares > max(NOISE_EDGE * deviation, 1 / WIDTH)
        if not clear.any():
            return self
        left = max(1 - shares[clear].sum(), 0.1)
        scales = np.sqrt(np.where(clear, 1 / (WIDTH * shares.clip(min=1 / WIDTH)), 1 / left))
        return replace(self, whitening=self.whitening @ axes * scales, noise=0)  # the noise may be one of those axes

    def reference(self, spread: float, deviation: float, backbone: str) -> DriftReference | None:
        """From the units' mean log squared distance, with its noise. None where that sets no upper bound."""
        most = max(spread, -REACH) + CAUTION * deviation
        if most > SATURATED * REACH:
            return None
        typical = np.exp(most)
        noise = min(self.noise / typical, 0.5)  # its share of that. It is the same for every image, and has no tail
        return DriftReference(
            mean=self.centre.tolist(),
            precision=(self.whitening @ self.whitening.T).tolist(),
            between=typical,  # as if all of the spread lay between patients
            within=0,
            early=backbone,
            limit=round(noise + TAIL * (1 - noise), 1),
        )
