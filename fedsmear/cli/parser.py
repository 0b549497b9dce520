"""Every command and option. Nothing heavy is imported, so that --help is quick."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from fedsmear.version import __version__

EXAMPLE = """example:
  fedsmear simulate data.root=cells labs=5 partition=stain out=run
  fedsmear predict run/model new-cells --out cells.csv

Research software, not a medical device."""


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors take two lines."""

    def error(self, message: str) -> NoReturn:
        """Exits with status 2, pointing to --help instead of printing the usage."""
        self.exit(2, f"{self.prog}: {message}\nSee `{self.prog} --help`.\n")


def _add_command(commands: Any, name: str, handler: str, summary: str) -> Parser:
    """Adds a command. `handler` is `module.function` within this package, and is imported only to run."""
    parser: Parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(handler=handler)
    return parser


def _add_settings(parser: Parser, example: str) -> None:
    """Lets a command take KEY=VALUE settings."""
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=f"such as {example}; see `fedsmear settings`")


def _add_group(commands: Any, name: str, summary: str) -> Any:
    """Adds a command that has commands of its own, and returns where to add those."""
    return commands.add_parser(name, help=summary, description=summary).add_subparsers(required=True, metavar="COMMAND")


def build_parser() -> Parser:
    """The parser of every command."""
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
    _add_data_commands(_add_group(commands, "data", "check, fetch or generate images"))
    _add_coordinator_commands(commands)
    _add_lab_commands(commands)
    return parser


def _add_study_commands(commands: Any) -> None:
    simulate = _add_command(commands, "simulate", "study.simulate", "run a study on simulated labs")
    _add_settings(simulate, "data.root=DIR labs=5 partition=stain out=RUN")
    simulate.add_argument("-m", "--multirun", action="store_true", help="sweep over values such as seed=0,1,2")

    compare = _add_command(commands, "compare", "study.compare", "compare labs alone, federated and pooled")
    _add_settings(compare, "data.root=DIR labs=5 partition=stain out=DIR")
    compare.add_argument(
        "--strategies", metavar="A,B", default="", help="also fedbn, head or finetune; default: the study's"
    )
    compare.add_argument("--seeds", metavar="0,1", default="0,1,2", help="default: %(default)s")
    compare.add_argument(
        "--baselines", metavar="A,B", default="alone,pooled,without,no_augmentation", help="default: %(default)s"
    )
    resume = _add_command(commands, "resume", "study.resume", "go on with a stopped run")
    resume.add_argument("run", type=Path)

    fuse = _add_command(commands, "fuse", "study.fuse", "fuse a run's models again, without retraining")
    fuse.add_argument("run", type=Path)
    _add_settings(fuse, "fusion.target_sensitivity=0.98 out=NEW_RUN")

    audit = _add_command(commands, "audit", "audit.run", "attack a finished simulation, to see what it leaks")
    audit.add_argument("run", type=Path)
    audit.add_argument(
        "--only",
        metavar="A,B",
        help="of accounts, splits, releases, white_box, black_box, membership, reconstruction, validation_round",
    )
    audit.add_argument("--effort", type=float, default=1, help="scales samples, canaries and training; default: 1")
    audit.add_argument("--out", type=Path, help="a folder for audit.html and audit.json; default: the run")
    _add_settings(_add_command(commands, "settings", "study.show_settings", "print every setting"), "preset=demo")


def _add_model_commands(commands: Any) -> None:
    predict = _add_command(commands, "predict", "model.predict", "classify images, or find and count cells")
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

    export = _add_command(commands, "export", "model.export", "write a classifier as ONNX, with a model card")
    export.add_argument("model", type=Path, help="a run, or its `model` folder")
    export.add_argument("--out", type=Path, default=Path("export"), help="a new folder; default: export")

    evaluate = _add_command(commands, "evaluate", "model.evaluate", "score a saved model on labelled images")
    evaluate.add_argument("model", type=Path, help="the `model` folder of a run")
    evaluate.add_argument("source", type=Path, help="class folders, a CSV manifest, or fields with box labels")
    _add_settings(evaluate, "data.class_map.sick=Parasitized")
    evaluate.add_argument("--include-seen", action="store_true", help="keep the patients that the model has seen")
    evaluate.add_argument("--json", action="store_true")


def _add_data_commands(commands: Any) -> None:
    check = _add_command(commands, "check", "data.check", "open every image, and describe the set")
    check.add_argument("source", type=Path, help="class folders, a CSV manifest, or fields with box labels")
    _add_settings(check, "data.positive=sick")
    check.add_argument("--json", action="store_true")

    fetch = _add_command(commands, "fetch", "data.fetch", "download and verify a public set")
    fetch.add_argument("name", choices=("nih-cells",))
    fetch.add_argument("folder", type=Path)
    fetch.add_argument("--mirror", metavar="URL", help="another address for the same archive")

    synthetic = _add_command(commands, "synthetic", "data.synthetic", "draw synthetic cells to try things on")
    synthetic.add_argument("folder", type=Path)
    synthetic.add_argument("--patients", type=int, default=60)
    synthetic.add_argument("--fields", action="store_true", help="whole fields with boxes, for a detector")


def _adder(commands: Any, side: str, summary: str) -> Any:
    group = _add_group(commands, side, summary)

    def add(name: str, summary: str) -> Parser:
        parser = _add_command(group, name, f"{side}.{name.replace('-', '_')}", summary)
        default = Path("~/.fedsmear", side)
        parser.add_argument("--home", type=Path, default=default, help=f"the {side}'s folder; default: {default}")
        return parser

    return add


def _add_coordinator_commands(commands: Any) -> None:
    """Adds `fedsmear coordinator` and its commands."""
    add = _adder(commands, "coordinator", "coordinate real labs")
    init = add("init", "make the certificate authority and settings")
    init.add_argument("--address", required=True, metavar="HOST:PORT", help="what labs will dial")
    init.add_argument("--listen", metavar="HOST:PORT", help="where to listen, if that differs")
    init.add_argument("--classes", default="Parasitized,Uninfected", help="default: %(default)s")
    add_lab = add("add-lab", "enrol a lab from its card")
    add_lab.add_argument("card", type=Path)
    add_lab.add_argument("--fingerprint", help="as the lab reads it to you")
    add("revoke", "shut a lab out").add_argument("name")
    add("renew", "renew the certificate").add_argument("--authority", action="store_true", help="and its authority")
    add("start", "listen for labs, until stopped")
    add("stop", "stop listening")
    add("status", "show the labs and certificates")
    _add_settings(add("run", "run a study"), "preset=malaria out=RUN")


def _add_lab_commands(commands: Any) -> None:
    """Adds `fedsmear lab` and its commands."""
    add = _adder(commands, "lab", "take part as a real lab")
    init = add("init", "check the data, and make keys and a policy")
    init.add_argument("--name", required=True)
    init.add_argument(
        "--data", required=True, type=Path, help="class folders, a CSV manifest, or fields with box labels"
    )
    init.add_argument("--dp", choices=("required", "optional"), help="must studies use differential privacy?")
    _add_settings(init, "data.class_map.sick=Parasitized")
    join = add("join", "pin the coordinator and the other labs")
    join.add_argument("file", type=Path, help="the coordinator's federation.json")
    join.add_argument("--fingerprint", help="as the coordinator reads it to you")
    add("start", "connect and answer, until stopped")
    add("stop", "disconnect")
    add("status", "show the connection, budgets and what waits for approval")
    approve = add("approve", "approve one study's plan")
    approve.add_argument("code", help="from the study's page")
    approve.add_argument(
        "--give-up-bounds", type=int, metavar="N", help="consent that N patients lose the bound of private studies"
    )
    log = add("log", "verify and list all that left")
    log.add_argument("--receipt", help="check that the log holds this receipt")
    log.add_argument("--json", action="store_true")
    audit = add("audit", "check the log against the ledger, and attack the model; sends nothing")
    audit.set_defaults(handler="audit.lab")
    audit.add_argument("--study", help="default: the latest that trained here")
    audit.add_argument("--receipt", help="check that the log holds this receipt")
    audit.add_argument("--effort", type=float, default=1, help="scales samples and training; default: 1")
    add("patient", "show which studies used a patient").add_argument("id")
    withdraw = add("withdraw", "leave a patient out from now on")
    withdraw.add_argument("id")
    withdraw.add_argument("--yes", action="store_true", help="do not ask first")
    add("purge", "empty the cache")
    add("renew", "make new keys").add_argument("--yes", action="store_true", help="do not ask first")
