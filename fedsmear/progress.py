"""Progress bars and notes, on standard error."""

import sys
from weakref import WeakSet

from tqdm import tqdm

_bars = WeakSet[tqdm]()


def progress_bar(description: str, total: int, unit: str) -> tqdm:
    """A bar that redraws seldom when standard error is no terminal."""
    bar = tqdm(
        desc=description,
        total=total,
        unit=unit,
        disable=not total,
        mininterval=0.2 if sys.stderr.isatty() else 15,
        smoothing=0.1,
        bar_format="{desc} {bar:20} {n_fmt}/{total_fmt} {unit}, {remaining} left{postfix}",
    )
    _bars.add(bar)
    return bar


def close_bars() -> None:
    """Closes every bar. An error leaves a generator's open, to be drawn once more below the message."""
    for bar in list(_bars):
        bar.close()


def say(message: str) -> None:
    """Prints a line without breaking a bar."""
    tqdm.write(message, file=sys.stderr)
