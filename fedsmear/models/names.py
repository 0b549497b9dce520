"""The papers' names for backbones."""

import re

import timm

from fedsmear import plugins
from fedsmear.errors import UserError, did_you_mean

PAPER_NAMES = {
    "ResNet50": "resnet50",
    "ResNet101V2": "resnetv2_101",
    "ResNetRS50": "resnetrs50",
    "VGG16": "vgg16",
    "VGG19": "vgg19",
    "InceptionV3": "inception_v3",
    "InceptionResNetV2": "inception_resnet_v2",
    "Xception": "legacy_xception",
    "MobileNetV2": "mobilenetv2_100",
    "DenseNet121": "densenet121",
    "DenseNet201": "densenet201",
    "EfficientNetB0": "tf_efficientnet_b0",
    "EfficientNetB2": "tf_efficientnet_b2",
    "EfficientNetB3": "tf_efficientnet_b3",
    "EfficientNetB4": "tf_efficientnet_b4",
    "EfficientNetB7": "tf_efficientnet_b7",
    "EfficientNetV2B0": "tf_efficientnetv2_b0",
    "EfficientNetV2S": "tf_efficientnetv2_s.in21k_ft_in1k",
    "ConvNeXtLarge": "convnext_large",
    "NASNetLarge": "nasnetalarge",
    "NASNetMobile": "mnasnet_100",
}
STAND_INS = {"NASNetMobile": "timm has no NASNetMobile: mnasnet_100 is a stand-in for it."}


def _paper_name(name: str) -> str | None:
    # timm's own `efficientnet_b0` is another network than the papers' EfficientNetB0, so underscores count.
    return {paper.lower(): paper for paper in PAPER_NAMES}.get(re.sub(r"[ -]", "", name).lower())


def is_backbone(name: str) -> bool:
    """Whether timm or an installed plugin has a model of this name."""
    if name in plugins.installed("backbones"):
        plugins.load("backbones", name)  # which registers it with timm
    return timm.is_model(name)


def timm_name(name: str) -> str:
    """timm's name for a backbone that may be named as in the papers."""
    if paper := _paper_name(name):
        return PAPER_NAMES[paper]
    if not is_backbone(name):
        raise UserError(
            f"There is no backbone {name}.{did_you_mean(name, [*PAPER_NAMES, *timm.list_models()])} "
            "Use a paper's or a timm name; for a file write backbones='[{name:resnet18,weights:FILE}]'."
        )
    return name


def stand_in_note(name: str) -> str | None:
    """What to tell the user if timm lacks the paper's network, and another stands in."""
    return STAND_INS.get(_paper_name(name) or "")
