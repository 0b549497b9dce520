"""The command line's shape. Nothing heavy is imported until a command runs."""

import argparse
import io
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

from fedsmear.cli.deployment_commands import add_coordinator_commands, add_lab_commands
from fedsmear.cli.interrupt import Interruption
from fedsmear.cli.parsing import Parser, add_command, add_group, add_settings
from fedsmear.errors import UserError
from fedsmear.faults import explained
from fedsmear.version import __version__

EXAMPLE = """example:
  fedsmear simulate data.root=cells labs=5 partition=stain out=run
  fedsmear predict run/model new-cells --out cells.csv

Research software, not a medical device."""


def build_parser() -> Parser:
    parser = Parser(
        prog="fedsmear",
        description="Federated learning on blood smears.",
        epilog=EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"fedsmear {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_study_commands(commands)
    _add_model_commands(commands)
    _add_data_commands(add_group(commands, "data", "check, fetch or generate images"))
    add_coordinator_commands(commands)
    add_lab_commands(commands)
    return parser


def _add_study_commands(commands: Any) -> None:
    simulate = add_command(commands, "simulate", "study.simulate", "run a study on simulated labs")
    add_settings(simulate, "data.root=DIR labs=5 partition=stain out=RUN")
    simulate.add_argument("-m", "--multirun", action="store_true", help="sweep over values such as seed=0,1,2")

    compare = add_command(commands, "compare", "study.compare", "compare labs alone, federated and pooled")
    add_settings(compare, "data.root=DIR labs=5 partition=stain out=DIR")
    compare.add_argument(
        "--strategies", metavar="A,B", default="", help="also fedbn, head or finetune; default: the study's"
    )
    compare.add_argument("--seeds", metavar="0,1", default="0,1,2", help="default: %(default)s")
    compare.add_argument(
        "--baselines", metavar="A,B", default="alone,pooled,without,no_augmentation", help="default: %(default)s"
    )
    resume = add_command(commands, "resume", "study.resume", "go on with a stopped run")
    resume.add_argument("run", type=Path)

    fuse = add_command(commands, "fuse", "study.fuse", "fuse a run's models again, without retraining")
    fuse.add_argument("run", type=Path)
    add_settings(fuse, "fusion.target_sensitivity=0.98 out=NEW_RUN")

    audit = add_command(commands, "audit", "audit.run", "attack a finished simulation, to see what it leaks")
    audit.add_argument("run", type=Path)
    audit.add_argument(
        "--only",
        metavar="A,B",
        help="of accounts, splits, releases, white_box, black_box, membership, reconstruction, validation_round",
    )
    audit.add_argument("--effort", type=float, default=1, help="scales samples, canaries and training; default: 1")
    audit.add_argument("--out", type=Path, help="a folder for audit.html and audit.json; default: the run")
    add_settings(add_command(commands, "settings", "study.show_settings", "print every setting"), "preset=demo")


def _add_model_commands(commands: Any) -> None:
    predict = add_command(commands, "predict", "model.predict", "classify images, or find and count cells")
    predict.add_argument("model", type=Path, help="the `model` folder of a run")
    predict.add_argument("images", nargs="+", type=Path, help="files, folders or CSV manifests")
    predict.add_argument("--out", type=Path, default=Path("predictions.csv"), help="default: predictions.csv")
    predict.add_argument("--force", action="store_true", help="replace the CSV file if it exists")
    predict.add_argument(
        "--explain",
        "--annotate",
        nargs="?",
        const="",
        metavar="DIR",
        help="write Grad-CAM overlays or drawn boxes, by default beside the CSV file",
    )
    predict.add_argument("--min-score", type=float, help="list all of a detector's boxes from this score, as AP needs")
    predict.add_argument("--patient-pattern", metavar="REGEX", help="finds the id in a name, for a detector's summary")
    predict.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")

    export = add_command(commands, "export", "model.export", "write a classifier as ONNX, with a model card")
    export.add_argument("model", type=Path, help="a run, or its `model` folder")
    export.add_argument("--out", type=Path, default=Path("export"), help="a new folder; default: export")

    evaluate = add_command(commands, "evaluate", "model.evaluate", "score a saved model on labelled images")
    evaluate.add_argument("model", type=Path, help="the `model` folder of a run")
    evaluate.add_argument("source", type=Path, help="class folders, a CSV manifest, or fields with box labels")
    add_settings(evaluate, "data.class_map.sick=Parasitized")
    evaluate.add_argument("--include-seen", action="store_true", help="keep the patients that the model has seen")
    evaluate.add_argument("--json", action="store_true")


def _add_data_commands(commands: Any) -> None:
    check = add_command(commands, "check", "data.check", "open every image, and describe the set")
    check.add_argument("source", type=Path, help="class folders, a CSV manifest, or fields with box labels")
    add_settings(check, "data.positive=sick")
    check.add_argument("--json", action="store_true")

    fetch = add_command(commands, "fetch", "data.fetch", "download and verify a public set")
    fetch.add_argument("name", choices=("nih-cells",))
    fetch.add_argument("folder", type=Path)
    fetch.add_argument("--mirror", metavar="URL", help="another address for the same archive")

    synthetic = add_command(commands, "synthetic", "data.synthetic", "draw synthetic cells to try things on")
    synthetic.add_argument("folder", type=Path)
    synthetic.add_argument("--patients", type=int, default=60)
    synthetic.add_argument("--fields", action="store_true", help="whole fields with boxes, for a detector")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status. Without `argv` the process is the command's own, and Ctrl-C may end it."""
    interruption = Interruption()
    if argv is None:
        interruption.watch()
        if isinstance(sys.stdout, io.TextIOWrapper):  # a user's names must not end a command on a plain terminal
            sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with explained():
            return _run(_parse(argv))
    except (KeyboardInterrupt, Exception) as error:
        stopped = isinstance(error, KeyboardInterrupt)
        if stopped or interruption.happened:  # a library may turn Ctrl-C into an error of its own
            return interruption.announce(str(error) if stopped else interruption.resume_hint)
        if not isinstance(error, UserError):
            raise
        print(f"fedsmear: {error}", file=sys.stderr)
        return 1


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    # argparse would refuse settings that come after an option.
    arguments, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognised arguments: {' '.join(rest)}")
    if rest:
        arguments.overrides += rest
    return arguments


def _run(arguments: argparse.Namespace) -> int:
    from fedsmear.progress import close_bars
    from fedsmear.runfolder import RunFolder

    module, function = arguments.handler.split(".")
    # A run that is being resumed can be resumed again while torch is still loading, too.
    with RunFolder(arguments.run.resolve()).resumable() if function == "resume" else nullcontext():
        try:
            return getattr(import_module(f"fedsmear.cli.{module}"), function)(arguments) or 0
        finally:
            close_bars()
