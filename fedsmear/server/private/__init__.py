"""The stages of a study under differential privacy. They see only noised sums."""

from fedsmear.server.private.census import take_census
from fedsmear.server.private.testing import run_test
from fedsmear.server.private.training import train_backbones
from fedsmear.server.private.validation import validate_and_fuse

__all__ = ["run_test", "take_census", "train_backbones", "validate_and_fuse"]
