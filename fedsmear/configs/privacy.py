"""Differential privacy, secure aggregation, and the rules of simulated labs."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedsmear.configs.base import (
    ADDED,
    MOST_NOISED_STEPS,
    AbsolutePath,
    Count,
    Frozen,
    NoisedSteps,
    Positive,
    Size,
    Steps,
)

MIN_IMAGES, MIN_PATIENTS = 50, 5  # a real lab's default floor for one update. Some 100 images reach it


class PrivacySettings(Frozen):
    """Differential privacy and secure aggregation."""

    epsilon: float | None = Field(None, ge=0.01, le=50)
    """The budget of the whole study, from 0.01 to 50. Without it there is no DP."""
    delta: float = Field(1e-5, ge=1e-10, le=0.01)
    """The chance that the bound of epsilon fails."""
    unit: Literal["patient", "image"] = "patient"
    """What is protected: `patient` or `image`."""
    secure_sums: bool | None = None
    """Secure aggregation. Without it, on at real labs and in private simulations of up to 50 labs."""
    skip_spent: bool = False
    """Labs leave out patients without budget, instead of refusing."""
    head_rounds: NoisedSteps = 40
    """Steps on frozen features."""
    head_lr: Positive = 0.25
    """Their rate. With `privacy.adaptive` it is the most, and noise lowers it."""
    finetune_rounds: int = Field(0, ge=0, le=MOST_NOISED_STEPS)
    """DP-SGD steps on the whole network. With `train.freeze` or `train.lora` they are on what trains, and 20."""
    finetune_lr: Positive = 0.02
    """Their rate."""
    sample_rate: float = Field(0.25, gt=0, le=1)
    """The share of units in a fine-tuning step."""
    images_a_patient: Steps = 16
    """The most images of one patient in such a step."""
    clip: float = Field(0.05, ge=1e-3, le=1e3)  # far smaller, and a length could underflow unclipped
    """A gradient's greatest norm, from 0.001. Steps are taken in units of it."""
    tree_rounds: Annotated[NoisedSteps, ADDED] = 16
    """Boosting rounds of the private XGBoost head."""
    adaptive: Annotated[bool, ADDED] = False
    """Fits the head's training to noised counts, as [the private recipe](privacy.md#the-private-recipe) does."""
    declared_units: Annotated[Count | None, ADDED] = None
    """About how many patients or images the labs say they have in all, for [the forecast](privacy.md#the-forecast)."""
    noise: Annotated[Literal["local", "shared"], ADDED] = "local"
    """`local`: each lab adds the whole noise. [`shared`](privacy.md#shared-noise): each adds a part, on trust."""
    colluders: Annotated[int, Field(ge=0, le=10_000), ADDED] = 1
    """With shared noise, how many labs may take their part off, or add none, while the guarantee holds."""
    quorum: Annotated[Size | None, ADDED] = None
    """With shared noise, the fewest labs in a sum. Without it, `quorum`, or four fifths of the labs and at least 3."""

    @property
    def shared(self) -> bool:
        """Whether labs share one noise."""
        return self.noise == "shared"

    @model_validator(mode="after")
    def _has_noise_to_share(self) -> Self:
        if self.shared and self.epsilon is None:
            raise ValueError("privacy.noise=shared needs differential privacy. Add preset=private, or privacy.epsilon")
        return self


class SimulatedLabSettings(Frozen):
    """What real labs would each set in their policy."""

    stores: AbsolutePath | None = None
    """Where simulated labs keep their ledger and their patients' splits, if not in the run."""
    cap_epsilon: Positive | None = None
    """A patient's lifetime cap: 10 with `lab.stores`, and otherwise the study's own budget."""
    cap_delta: Positive | None = None
    """Likewise, with 1e-4."""
    min_cohort: int = Field(3, ge=2)
    """The fewest labs in a masked sum."""
    min_images: int = Field(0, ge=0)
    """[The floor](privacy.md#without-differential-privacy) behind an update, which at real labs is 50."""
    min_patients: int = Field(0, ge=0)
    """Likewise, with 5."""
    give_up_bounds: bool = False
    """Lets a study without DP use patients whom private studies in `lab.stores` have protected."""
    exact_scores: bool = True
    """Writes `predictions.csv`, and adds exact test scores to a private simulation."""
