"""Every command and option. Nothing heavy is imported, so that --help is quick."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from fedsmear.devices import NAMES, device_name
from fedsmear.version import __version__

EXAMPLE = """example:
  fedsmear simulate data.root=cells labs=5 partition=stain out=run
  fedsmear predict run/model new-cells --out cells.csv

Research software, not a medical device."""
SETTINGS = "such as {}; see `fedsmear settings`"
MODEL, LABELLED = "the `model` folder of a run", "class folders, a CSV manifest, or fields with box labels"
AUDITS = "accounts, splits, releases, white_box, black_box, membership, reconstruction, validation_round"
Option = Callable[..., object]  # adds an option or an argument to one command
Add = Callable[..., Option]


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors take two lines."""

    def error(self, message: str) -> NoReturn:
        """Exits with status 2, pointing to --help instead of printing the usage."""
        self.exit(2, f"{self.prog}: {message}\nSee `{self.prog} --help`.\n")


def _device(text: str) -> str:
    try:
        return device_name(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


@dataclass(frozen=True)
class _Commands:
    """Adds commands that the functions of the same names in one `module` of this package run."""

    choices: Any  # what `add_subparsers` returned
    module: str
    has_home: bool = False

    def add(self, name: str, summary: str, settings: str = "", handler: str = "", **paths: str | None) -> Option:
        """Adds a command, and returns the function that gives it options.

        `paths` are its first arguments, with their help. `settings` is an example, if it takes KEY=VALUE.
        """
        parser: Parser = self.choices.add_parser(name, help=summary, description=summary)
        parser.set_defaults(handler=handler or f"{self.module}.{name.replace('-', '_')}")
        for path, meaning in paths.items():
            parser.add_argument(path, type=Path, help=meaning)
        if settings:
            parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=SETTINGS.format(settings))
        if self.has_home:
            home = Path("~/.fedsmear", self.module)
            parser.add_argument("--home", type=Path, default=home, help=f"the {self.module}'s folder; default: {home}")
        return parser.add_argument


def build_parser() -> Parser:
    """The parser of every command."""
    about, formatter = "Federated learning on blood smears.", argparse.RawDescriptionHelpFormatter
    parser = Parser(prog="fedsmear", description=about, epilog=EXAMPLE, formatter_class=formatter)
    parser.add_argument("--version", action="version", version=f"fedsmear {__version__}")
    top = parser.add_subparsers(required=True, metavar="COMMAND")

    def group(name: str, summary: str, has_home: bool = False) -> Add:
        own = top.add_parser(name, help=summary, description=summary)
        return _Commands(own.add_subparsers(required=True, metavar="COMMAND"), name, has_home).add

    _study_commands(_Commands(top, "study").add)
    _model_commands(_Commands(top, "model").add)
    _paper_commands(group("paper", "make the papers' own tables"))
    _data_commands(group("data", "check, fetch or generate images"))
    _coordinator_commands(group("coordinator", "coordinate real labs", has_home=True))
    _lab_commands(group("lab", "take part as a real lab", has_home=True))
    return parser


def _study_commands(add: Add) -> None:
    option = add("simulate", "run a study on simulated labs", "data.root=DIR labs=5 partition=stain out=RUN")
    option("-m", "--multirun", action="store_true", help="sweep over values such as seed=0,1,2, and sum them up")

    example = "data.root=DIR labs=5 partition=stain out=DIR"
    option = add("compare", "compare labs alone, federated and pooled", example)
    option("--strategies", metavar="A,B", default="", help="also fedbn, head or finetune; default: the study's")
    option("--seeds", metavar="0,1", default="0,1,2", help="default: %(default)s")
    option("--baselines", metavar="A,B", default="alone,pooled,without,no_augmentation", help="default: %(default)s")

    add("resume", "go on with a stopped run", run=None)
    add("fuse", "fuse a run's models again, without retraining", "fusion.target_sensitivity=0.98 out=NEW_RUN", run=None)

    option = add("tables", "write tables as Markdown and LaTeX, and charts as SVG", folder="a run, sweep or comparison")
    option("--out", type=Path, help="a new folder for them; default: that folder")

    option = add("audit", "attack a finished simulation, to see what it leaks", handler="audit.run", run=None)
    option("--only", metavar="A,B", help=f"of {AUDITS}")
    option("--effort", type=float, default=1, help="scales samples, canaries and training; default: 1")
    option("--out", type=Path, help="a folder for audit.html and audit.json; default: the run")

    summary = "download a study's pretrained weights, to carry them to a machine without internet"
    add("weights", summary, "preset=private", folder="which goes to ~/.fedsmear/weights there")

    add("settings", "print every setting", "preset=demo", handler="study.show_settings")


def _model_commands(add: Add) -> None:
    option = add("predict", "classify images or find cells, and give each patient a result", model=MODEL)
    option("images", nargs="+", type=Path, help="files, folders or CSV manifests")
    option("--out", type=Path, default=Path("predictions.csv"), help="default: predictions.csv")
    option("--force", action="store_true", help="replace the files of an earlier run")
    explain = "write Grad-CAM overlays or drawn boxes, by default beside the CSV file"
    option("--explain", "--annotate", nargs="?", const="", metavar="DIR", help=explain)
    option("--classifier", type=Path, metavar="MODEL", help="judges the cells that a detector finds")
    option("--min-score", type=float, help="list all of a detector's boxes from this score, as AP needs")
    option("--patient-pattern", metavar="REGEX", help="finds the patient's id in a name, or `none`")
    option("--as-patient", metavar="ID", help="take all images as this patient's, whatever their names")
    option("--no-pages", dest="pages", action="store_false", help="write no page for each patient")
    option("--microns-per-pixel", type=float, metavar="SIZE", help="of the fields, for a detector")
    option("--white-cells", metavar="COUNT", help="one patient's, per microlitre or in 10^9/L, for a thick film")
    option("--device", type=_device, default="auto", help=NAMES)

    option = add("adapt", "fit a classifier to your lab's images; sends nothing", model=MODEL)
    given = "files, folders or CSV manifests, and settings such as data.class_map.sick=Parasitized"
    option("overrides", nargs="+", metavar="IMAGES", help=given)
    option("--out", type=Path, required=True, metavar="NEW", help="a new folder")
    option("--unlabelled", "--unlabeled", action="store_true", help="ignore class folders and a manifest's labels")

    summary = "choose a model's rule for patients on your own labelled ones; sends nothing"
    option = add("calibrate", summary, "patients.specificity=0.99", model=MODEL, source=LABELLED)
    option("--out", type=Path, required=True, metavar="NEW", help="a new folder")
    option("--include-seen", action="store_true", help="keep the patients that the model has seen")

    option = add("convert", "copy an earlier release's model, with the graph that predicts without torch", model=MODEL)
    option("--out", type=Path, required=True, metavar="NEW", help="a new folder")

    option = add("export", "write a classifier as ONNX, with a model card", model="a run, or its `model` folder")
    option("--out", type=Path, default=Path("export"), help="a new folder; default: export")
    int8 = "files, folders or manifests: makes an int8 model on some of them, and checks it on the others"
    option("--int8", nargs="+", type=Path, metavar="IMAGES", help=int8)
    option("--patient-pattern", metavar="REGEX", help="finds the patient's id in the names of those, or `none`")

    example = "data.class_map.sick=Parasitized"
    option = add("evaluate", "score a saved model on labelled images", example, model=MODEL, source=LABELLED)
    option("--include-seen", action="store_true", help="keep the patients that the model has seen")
    option("--json", action="store_true")


def _paper_commands(add: Add) -> None:
    def table(name: str, summary: str) -> Option:
        option = add(name, summary)
        source = "a finished simulation, which is only read, or the settings of a new one, such as data.root=DIR"
        option("overrides", nargs="+", metavar="RUN|KEY=VALUE", help=source)
        option("--out", type=Path, help="a new folder, as out=DIR; default: one in runs/")
        return option

    table("backbones", "score every backbone and every pair on the test set, with a heat map")
    option = table("search", "compare WOA alone and GA alone with WOA>GA, at equal evaluations")
    option("--seeds", metavar="0,1", help="of the searches; default: 0 to 19")
    table("heads", "score every head on every backbone on the test set")


def _data_commands(add: Add) -> None:
    option = add("check", "open every image, and describe the set", "data.positive=sick", source=LABELLED)
    option("--json", action="store_true")

    option = add("fetch", "download and verify a public set")
    option("name", choices=("nih-cells",))
    option("folder", type=Path)
    option("--mirror", metavar="URL", help="another address for the same archive")

    option = add("synthetic", "draw synthetic cells to try things on", folder=None)
    option("--patients", type=int, default=60)
    option("--fields", action="store_true", help="whole fields with boxes, for a detector")


def _console_command(add: Add, side: str) -> None:
    option = add("console", "print a link to pages for a browser, and serve them", handler=f"console.{side}")
    option("--port", type=int, default=0, help="on loopback; default: a free one")
    option("--url", help="the address at which a proxy of yours serves it, such as https://smears.example.org")


def _coordinator_commands(add: Add) -> None:
    option = add("init", "make the certificate authority and settings")
    option("--address", required=True, metavar="HOST:PORT", help="what labs will dial")
    option("--listen", metavar="HOST:PORT", help="where to listen, if that differs")
    option("--classes", default="Parasitized,Uninfected", help="default: %(default)s")

    option = add("add-lab", "enrol a lab from its card", card=None)
    option("--fingerprint", help="as the lab reads it to you")
    option = add("revoke", "shut a lab out")
    option("name")
    option = add("renew", "renew the certificate")
    option("--authority", action="store_true", help="and its authority")
    add("start", "listen for labs and work through the queue, until stopped")
    add("stop", "stop listening")
    _console_command(add, "coordinator")
    add("status", "show the labs and certificates")
    add("run", "run a study", "preset=malaria out=RUN")

    example = "preset=private title=TEXT"
    option = add("cost", "show what a study would cost the labs; asks nobody", example, handler="queue.cost")
    option("--json", type=Path, metavar="FILE", help="also write it to this new file")
    add("submit", "add a study to the queue", example, handler="queue.submit")
    option = add("studies", "list the studies, or show one's progress", handler="queue.studies")
    option("id", nargs="?")
    option = add("cancel", "call off a queued or running study", handler="queue.cancel")
    option("id")
    option = add("resume", "queue a study again, to go on from where it stopped", handler="queue.queue_again")
    option("id")
    option("--without-declined", action="store_true", help="as a new study, without the labs that declined or left")
    option = add("data", "show the consortium's data, from approved studies' censuses", handler="censuses.data")
    option("id", nargs="?", help="a study's number; default: the latest census")


def _lab_study_commands(add: Add) -> None:
    def decision(name: str, summary: str, shareable: bool = True) -> Option:
        option = add(name, summary, handler=f"lab_studies.{name}")
        option("--name", help="who decides, which stays at the lab; default: the system's user")
        option("--reason", default="", help="why, for the release log")
        if shareable:
            option("--share-reason", action="store_true", help="tell the coordinator the reason too")
        return option

    option = decision("approve", "approve one study's plan", shareable=False)
    option("code", help="from the study's page")
    option("--give-up-bounds", type=int, metavar="N", help="consent that N patients lose the bound of private studies")

    option = decision("decline", "decline a study, and tell the coordinator")
    option("code", help="from the study's page")

    option = decision("leave", "stop this lab's part in a study, for good")
    option("study", help="as `fedsmear lab studies` lists it")
    option("--yes", action="store_true", help="do not ask first")

    add("decisions", "list who approved, declined or left which study", handler="lab_studies.list_decisions")
    option = add("form", "write a decision as a form to sign", handler="lab_studies.form")
    option("decision", help="its number, or a study's id or code for the last one about it")
    option("--out", type=Path, help="a new file; default: decision-NUMBER.html")

    option = add("studies", "list the studies, or show one's progress", handler="lab_studies.list_studies")
    option("study", nargs="?")

    option = add("log", "verify and list all that left", handler="lab_studies.log")
    option("--study", help="list only this study's entries")
    option("--receipt", help="check that the log holds this receipt")
    option("--json", action="store_true")


def _lab_commands(add: Add) -> None:
    example = "data.class_map.sick=Parasitized"
    option = add("init", "check the data, and make keys and a policy", example, handler="lab_setup.init")
    option("--name", required=True)
    option("--data", required=True, type=Path, help=LABELLED)
    option("--dp", choices=("required", "optional"), help="must studies use differential privacy?")

    file = "the coordinator's federation.json"
    option = add("join", "pin the coordinator and the other labs", handler="lab_setup.join", file=file)
    option("--fingerprint", help="as the coordinator reads it to you")

    add("start", "connect and answer, until stopped")
    add("stop", "disconnect")
    _console_command(add, "lab")
    add("status", "show the connection, budgets and what waits for approval")

    _lab_study_commands(add)

    option = add("audit", "check the log against the ledger, and attack the model; sends nothing", handler="audit.lab")
    option("--study", help="default: the latest that trained here")
    option("--receipt", help="check that the log holds this receipt")
    option("--effort", type=float, default=1, help="scales samples and training; default: 1")

    option = add("compare", "see whether a study helped this lab, against training alone; sends nothing")
    option("study", nargs="?", help="default: the latest")

    option = add("data", "read the data, count it and say what needs mending", handler="lab_data.data")
    option("--patients", action="store_true", help="also count each patient's images")

    option = add("patient", "show which studies used a patient", handler="lab_data.patient")
    option("id")

    option = add("withdraw", "leave a patient out from now on", handler="lab_data.withdraw")
    option("id")
    option("--yes", action="store_true", help="do not ask first")

    option = add("policy", "show the policy in plain words, or change it", handler="lab_policy.policy")
    option("overrides", nargs="*", metavar="KEY=VALUE", help="such as require_dp=yes")
    option("--yes", action="store_true", help="do not ask before weakening patients' protection")

    _lab_model_commands(add)
    _lab_label_commands(add)
    add("purge", "empty the cache")
    option = add("renew", "make new keys")
    option("--yes", action="store_true", help="do not ask first")


def _lab_model_commands(add: Add) -> None:
    add("models", "list the lab's models", handler="lab_models.models")
    option = add("use", "make and keep one patient's page; sends nothing", handler="lab_models.use")
    option("model", help="its id or title, from `lab models`")
    option("patient", help="the patient's id")
    option("images", nargs="+", type=Path, help="files or folders")
    option("--microns-per-pixel", metavar="SIZE", help="of the fields, for a detector")
    option("--white-cells", metavar="COUNT", help="per microlitre or in 10^9/L, for a thick film")
    option = add("pages", "list the patients' pages that are kept", handler="lab_models.pages")
    option("--delete", metavar="PAGE", help="delete this one")
    option("--finish", metavar="PAGE", help="make this one, from the images that the console has received")


def _lab_label_commands(add: Add) -> None:
    image, by = "its file, from here or from the data folder", "who decides; default: your login name"
    option = add(
        "review", "list the labels that a model most surely doubts; sends nothing", handler="lab_labels.review"
    )
    option("--top", type=int, default=20, help="how many to list; default: 20")
    option = add("correct", "correct an image's label, for later studies", handler="lab_labels.correct")
    option("image", help=image)
    option("label", metavar="class")
    option("--by", metavar="NAME", help=by)
    option = add("keep", "record that an image's label is right", handler="lab_labels.correct")
    option("image", help=image)
    option("--by", metavar="NAME", help=by)
    option = add("undo", "take back the last decision on a label", handler="lab_labels.undo")
    option("image", nargs="?", help="default: whichever was decided last")
    option("--by", metavar="NAME", help=by)
    add("corrections", "list every decision on a label, with who and when", handler="lab_labels.corrections")
