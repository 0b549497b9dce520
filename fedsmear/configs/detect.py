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
    """The detector, and the roles of its classes."""

    model: YoloName = "yolov5n"
    """The YOLO family and scale."""
    depth: Multiple | None = None
    """A multiple from 0.05 to 2, in place of the model's."""
    width: Multiple | None = None
    """Likewise."""
    weights: AbsolutePath | None = None
    """A local file to start from, in place of random weights."""
    transfer: bool = True
    """Given weights, also trains with a frozen backbone."""
    parasites: tuple[str, ...] | None = None
    """The classes that parasitaemia counts, if they are not recognised."""
    red_cells: tuple[str, ...] | None = None
    """Those that it counts against in a thin film."""
    white_cells: tuple[str, ...] | None = None
    """And in a thick film."""
    private_rounds: NoisedSteps = 300
    """DP-SGD steps."""
    private_crops: Size = 4
    """Crops of each patient or image in one such step."""

    @field_validator("parasites", "red_cells", "white_cells", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value
