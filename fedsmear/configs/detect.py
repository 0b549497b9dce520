"""The detector's settings."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from fedsmear.configs.base import AbsolutePath, Frozen, NoisedSteps, Size

YoloName = Annotated[str, Field(pattern=r"^yolo(v5|v8|11|12)[nsmlx]$")]
Multiple = Annotated[float, Field(ge=0.05, le=2)]
STRIDE = 32  # of the detector's coarsest map
MOST_CLASSES = 30
FIELD_GREY = 160  # what a field's mean colour becomes, with room for brighter spots


class DetectSettings(Frozen):
    model: YoloName = "yolov5n"
    depth: Multiple | None = None
    width: Multiple | None = None
    weights: AbsolutePath | None = None
    transfer: bool = True
    parasites: tuple[str, ...] | None = None
    red_cells: tuple[str, ...] | None = None
    white_cells: tuple[str, ...] | None = None
    private_rounds: NoisedSteps = 300
    private_crops: Size = 4

    @field_validator("parasites", "red_cells", "white_cells", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value
