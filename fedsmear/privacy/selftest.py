"""Before the first private step, the very model and code that will train are checked on made-up inputs."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fedsmear.errors import Refusal
from fedsmear.privacy.mechanism import Contributions, clipped_sum

TOLERANCE = 0.02  # a ReLU or a maximum can tip differently in a batch than alone


class FailedSelfTest(Refusal):
    """The private gradient is wrong. That rests on made-up inputs, so it says nothing of the lab's images."""


def self_test(contributions: Callable[[np.ndarray], Iterable[Contributions]], by_loop: Sequence[np.ndarray]) -> None:
    """Raises unless the clipped gradients match plain autograd's and keep their bound.

    `contributions` takes unit numbers. `by_loop` has each unit's gradient, computed on its own.
    """
    size, everyone = len(by_loop[0]), np.arange(len(by_loop))
    norms = np.array([np.linalg.norm(gradient) for gradient in by_loop])
    if not (np.isfinite(norms).all() and norms.all()):
        raise FailedSelfTest("the privacy self-test failed: this model gives no usable gradient")
    clip = norms.min() / 2

    def clipped(units: np.ndarray) -> np.ndarray:
        return clipped_sum(contributions(units), clip, size)

    expected = [gradient / length for gradient, length in zip(by_loop, norms, strict=True)]
    alone, together, without_first = clipped(everyone[:1]), clipped(everyone), clipped(everyone[1:])
    checks = {
        "a gradient differs from the one that a loop gives": np.linalg.norm(alone - expected[0]) <= TOLERANCE,
        "the model mixes the images of a batch": np.linalg.norm(together - sum(expected)) <= TOLERANCE * len(by_loop),
        "clipping does not hold its bound": np.linalg.norm(alone) <= 1
        and np.linalg.norm(together - without_first) <= 1 + TOLERANCE,
    }
    for problem, passed in checks.items():
        if not passed:
            raise FailedSelfTest(f"the privacy self-test failed: {problem}")
