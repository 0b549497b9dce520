"""Progress bars and notes, on standard error."""

import sys

from tqdm import tqdm


def progress_bar(description: str, total: int, unit: str) -> tqdm:
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        disable=not total,
        mininterval=0.2 if sys.stderr.isatty() else 15,
        smoothing=0.1,
        bar_format="{desc} {bar:20} {n_fmt}/{total_fmt} {unit}, {remaining} left{postfix}",
    )


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)
