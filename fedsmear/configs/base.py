"""What all settings are made of."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]
Share = Annotated[float, Field(gt=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=1)]
# Marks what format 1 did not have. Its default must keep the earlier behaviour: see `Plan.digest`.
ADDED = "added after format 1"


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
