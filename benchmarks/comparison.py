"""`fedsmear compare` under stain and label skew, on the small recipe. The default strategy must win on validation."""

from statistics import mean

from common import Targets, arguments
from federation import SMALL

import fedsmear

SHARED = ("fedavg", "fedprox", "scaffold", "fedavgm", "fedadam", "fedyogi", "qfedavg")
PERSONAL = ("fedbn", "head", "finetune")


def main() -> None:
    given, targets = arguments(__doc__), Targets()
    skews = [
        fedsmear.compare(
            *SMALL,
            f"data.root={given.data}",
            f"partition={skew}",
            f"out={given.out / skew}",
            strategies=SHARED + PERSONAL,
        )["arms"]
        for skew in ("stain", "label")
    ]
    for title in skews[0]:
        print(title, *(f"{arms[title]['accuracy']['value']:.2%} ({arms[title]['validation_loss']})" for arms in skews))
    losses = {name: mean(arms[name]["validation_loss"] for arms in skews) for name in SHARED}
    default = fedsmear.settings().strategy.name
    targets.at_most(f"validation loss of {default}, the default", losses[default], min(losses.values()))
    targets.exit()


if __name__ == "__main__":
    main()
