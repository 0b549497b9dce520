"""fedsmear against a plain Flower app and a bare loop, one after the other. The last line is the first ratio."""

import json
import subprocess
import sys
import time
from pathlib import Path

from common import Targets, arguments
from plain_flower import BATCH, LABS, RATE, ROUNDS, STEPS

SAME = (
    "backbones=[resnet18]", f"labs={LABS}", f"train.rounds={ROUNDS}", f"train.min_steps={STEPS}",
    "train.local_epochs=0.01", f"train.batch_size={BATCH}", f"train.lr={RATE}", "augment=false", "drift=false",
    "strategy=fedavg",
)  # fmt: skip
# The command itself, which also prints how long its training rounds took.
OURS = """
import sys, time
from fedsmear.cli.main import main
from fedsmear.server import training

honest, seconds = training._aggregate, []
def timed(*given):
    seconds.append(-time.perf_counter())
    result = honest(*given)
    seconds.append(time.perf_counter())
    return result

training._aggregate = timed
main(sys.argv[1:])
print(sum(seconds))
"""


def timed(*words: object) -> tuple[float, float]:
    """Seconds from start to finish, and the number that it printed last."""
    started = time.perf_counter()
    printed = subprocess.check_output([sys.executable, *map(str, words)], text=True)
    return time.perf_counter() - started, float(printed.split()[-1])


def warm_up(cells: Path, plain: Path) -> None:
    """Whichever ran first would otherwise pay for reading the images and the libraries from disk."""
    for file in Path(cells).glob("*/*"):
        file.read_bytes()
    imports = "import plain_flower, fedsmear.simulation.run, flwr.simulation, ray; plain_flower.new_model(True)"
    subprocess.check_call([sys.executable, "-c", imports], cwd=plain.parent)


def main() -> None:
    given, targets, plain = arguments(__doc__), Targets(), Path(__file__).with_name("plain_flower.py")
    run = given.out / "speed"
    warm_up(given.data, plain)
    ours, rounds = timed("-c", OURS, "simulate", *SAME, f"data.root={given.data}", f"out={run}")
    accuracy = json.loads((run / "metrics.json").read_text())["test"]["overall"]["models"]["fused"]["accuracy"]["value"]
    theirs, their_accuracy = timed(plain, "flower", given.data, run / "splits.csv")
    _, bare = timed(plain, "bare")
    print(f"fedsmear {ours:.0f} s ({rounds:.0f} s training); plain Flower {theirs:.0f} s; bare steps {bare:.0f} s")
    targets.at_least(
        f"accuracy {accuracy:.2%} against {their_accuracy:.2%}; points ahead", 100 * (accuracy - their_accuracy), -0.3
    )
    targets.at_most("training rounds over the bare steps", rounds / bare, 1.15)
    targets.at_least("times as fast as plain Flower", theirs / ours, 2)
    print(f"{theirs / ours:.2f}")
    targets.exit()


if __name__ == "__main__":
    main()
