"""`fedsmear lab init` and `join`, which read the lab's images."""

from argparse import Namespace

from fedsmear.cli.confirm import ask
from fedsmear.cli.lab import show_card
from fedsmear.client.deploy import joining
from fedsmear.client.deploy.home import LabHome
from fedsmear.errors import UserError, some
from fedsmear.protocol.cards import FederationFile

DP_QUESTION = """Must every study at this lab use differential privacy?
It bounds what a model can reveal about a patient, and costs some accuracy. Type required or optional:"""


def init(arguments: Namespace) -> None:
    """Makes a lab's folder, and describes its data."""
    home = LabHome(arguments.home)
    joining.check_new_lab(home, arguments.overrides)
    dp = arguments.dp or ask(DP_QUESTION, "--dp required or --dp optional").lower()
    if dp not in ("required", "optional"):
        raise UserError("Answer required or optional. Nothing was made.")
    inventory = joining.create_lab(home, arguments.name, arguments.data, arguments.overrides, dp == "required")
    patients = f"{len(set(inventory.owners())):,} patients" if inventory.has_patients else "no patient ids"
    classes = some(sorted({name for record in inventory.records for name in record.names}), 20)
    print(f"{len(inventory.records):,} images, all readable; {patients}; classes {classes}.")
    if not inventory.has_patients:
        print("Without ids, splits are by image, patients cannot be protected and none can withdraw.")
    findings = reading.findings if (reading := home.index.reading()) else ()
    print(*(each.text for each in findings if each.stops), f"Read the policy in {home.policy_file}.", sep="\n")
    show_card(home)


def join(arguments: Namespace) -> None:
    """Joins a federation, once its file matches the fingerprint that the coordinator gave by phone."""
    home, federation = LabHome.open(arguments.home), FederationFile.read(arguments.file)
    question = "Phone the coordinator. What is the federation fingerprint?"
    joining.join(home, federation, arguments.fingerprint or ask(question, "--fingerprint"))
    print(f"Joined {federation.address}, with {', '.join(federation.roster)}.")
    print(f"Phone those labs too. Each must know of the others, and have the fingerprint {federation.fingerprint}.")
    for warning in joining.data_warnings(home):
        print(warning)
