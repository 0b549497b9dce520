"""What a Flower message carries: one typed letter as JSON, and named arrays as raw bytes. No pickle."""

from typing import Annotated, Literal, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import Field, TypeAdapter

from fedsmear import __version__
from fedsmear.configs.base import Frozen
from fedsmear.protocol.detection import (
    DeliverDetector,
    DetectorGradient,
    FieldCensus,
    FindBoxes,
    MatchCounts,
    MatchSpread,
    MatchTally,
    NoisedFieldCensus,
    NoisedMatches,
    ValidateBoxes,
)
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.heads import (
    Bin,
    CellPatients,
    CellSums,
    ClassMoments,
    FeatureMoments,
    FeatureProducts,
    FineCounts,
    FourierFeatures,
    HeadLosses,
    Histograms,
    LossGradient,
    Prepare,
)
from fedsmear.protocol.noised import (
    HeadGradient,
    NetworkGradient,
    NoisedAccuracy,
    NoisedBlends,
    NoisedCensus,
    NoisedPositives,
    NoisedReliability,
    NoisedTestCounts,
)
from fedsmear.protocol.noised_heads import LeafSums, LogisticGradient, NoisedMoments
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.requests import (
    BlendCounts,
    Census,
    Deliver,
    DriftMoments,
    Extract,
    Predict,
    TemperatureLosses,
    TestSpread,
    TestTally,
    Train,
    Validate,
    ValidationRows,
)

MESSAGE_TYPE = "query"
DTYPES = {"<f4", "<f8", "<i2", "<i4", "<i8", "|u1"}
StudyId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
Hex = Annotated[str, Field(pattern=r"^([0-9a-f]{2}){16,64}$")]
AnyRequest = Annotated[
    Census
    | Train
    | Validate
    | Predict
    | Extract
    | DriftMoments
    | ValidationRows
    | TemperatureLosses
    | BlendCounts
    | TestTally
    | TestSpread
    | Deliver
    | FeatureMoments
    | FeatureProducts
    | Prepare
    | ClassMoments
    | FineCounts
    | Bin
    | Histograms
    | FourierFeatures
    | LossGradient
    | CellPatients
    | CellSums
    | HeadLosses
    | FieldCensus
    | ValidateBoxes
    | FindBoxes
    | MatchCounts
    | MatchTally
    | MatchSpread
    | DeliverDetector
    | NoisedFieldCensus
    | DetectorGradient
    | NoisedMatches
    | NoisedMoments
    | LogisticGradient
    | LeafSums
    | NoisedCensus
    | HeadGradient
    | NetworkGradient
    | NoisedAccuracy
    | NoisedReliability
    | NoisedBlends
    | NoisedPositives
    | NoisedTestCounts,
    Field(discriminator="kind"),
]


class Join(Frozen):
    step: Literal["join"] = "join"
    version: str = __version__
    plan: Plan
    mask_keys: dict[str, str] = {}  # only to be compared with those that the lab has pinned

    @property
    def study(self) -> str:
        return self.plan.study


class Ask(Frozen):
    """With a cohort, the answer is one part of their sum. Without, it stands alone and needs consent."""

    step: Literal["ask"] = "ask"
    study: StudyId
    request: AnyRequest
    cohort: tuple[str, ...] | None
    attempt: Hex | None = None  # of a secure sum
    sequence: int = Field(0, ge=0, lt=2**63)  # of the attempt: a later one has a greater


class Unmask(Frozen):
    """Every reply of an attempt has arrived. These are the envelopes that the peers sealed for this lab."""

    step: Literal["open"] = "open"
    study: StudyId
    attempt: Hex
    envelopes: dict[str, Hex]


class Shelve(Frozen):
    """The coordinator has stopped waiting for the study's approval. It may still be resumed."""

    step: Literal["shelve"] = "shelve"
    study: StudyId


class Close(Frozen):
    """The study is over, and the lab may drop its working state."""

    step: Literal["close"] = "close"
    study: StudyId


class Reply(Frozen):
    outcome: Literal["done", "withheld", "waiting", "refused", "failed"] = "done"
    reason: str = Field("", max_length=1000, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")  # it is shown in a terminal
    receipt: Hex | None = None  # the head of the lab's release log
    min_cohort: int = 2  # on joining, from its policy
    answers_alone: bool = False  # likewise
    envelopes: dict[str, Hex] = {}  # by recipient
    seeds: dict[str, Hex] = {}  # by owner


Instruction = Join | Ask | Unmask | Shelve | Close
INSTRUCTION: TypeAdapter[Instruction] = TypeAdapter(Annotated[Instruction, Field(discriminator="step")])


def pack(instruction: Instruction | Reply, arrays: Arrays | None = None) -> RecordDict:
    packed = {
        name: Array(dtype=array.dtype.str, shape=array.shape, stype="raw", data=array.tobytes())
        for name, array in (arrays or {}).items()
    }
    return RecordDict({"letter": ConfigRecord({"json": instruction.model_dump_json()}), "arrays": ArrayRecord(packed)})


def unpack(content: RecordDict) -> tuple[str, dict[str, np.ndarray]]:
    """The letter's JSON, and read-only views of the arrays."""
    arrays = {}
    for name, array in content.array_records["arrays"].items():
        if array.dtype not in DTYPES:
            raise ValueError("unknown array type")
        arrays[name] = np.frombuffer(array.data, dtype=array.dtype).reshape(array.shape)
    return cast(str, content.config_records["letter"]["json"]), arrays
