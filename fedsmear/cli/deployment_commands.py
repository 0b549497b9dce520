"""The shape of `fedsmear coordinator` and `fedsmear lab`."""

from pathlib import Path
from typing import Any

from fedsmear.cli.parsing import Parser, add_command, add_group, add_settings


def _adder(commands: Any, side: str, summary: str) -> Any:
    group = add_group(commands, side, summary)

    def add(name: str, summary: str) -> Parser:
        parser = add_command(group, name, f"{side}.{name.replace('-', '_')}", summary)
        default = Path("~/.fedsmear", side)
        parser.add_argument("--home", type=Path, default=default, help=f"the {side}'s folder; default: {default}")
        return parser

    return add


def add_coordinator_commands(commands: Any) -> None:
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
    add_settings(add("run", "run a study"), "preset=malaria out=RUN")


def add_lab_commands(commands: Any) -> None:
    add = _adder(commands, "lab", "take part as a real lab")
    init = add("init", "check the data, and make keys and a policy")
    init.add_argument("--name", required=True)
    init.add_argument(
        "--data", required=True, type=Path, help="class folders, a CSV manifest, or fields with box labels"
    )
    init.add_argument("--dp", choices=("required", "optional"), help="must studies use differential privacy?")
    add_settings(init, "data.class_map.sick=Parasitized")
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
