"""`fedsmear lab ...`"""

import json
import shutil
from argparse import Namespace

from fedsmear.cli.confirm import ask
from fedsmear.client.deploy.home import LabHome, LabSettings
from fedsmear.configs import compose
from fedsmear.data.inventory import take_inventory
from fedsmear.data.records import fold
from fedsmear.data.sources import list_either
from fedsmear.errors import UserError, some
from fedsmear.files import check_unused
from fedsmear.protocol.cards import FederationFile

DP_QUESTION = """Must every study at this lab use differential privacy?
It bounds what a model can reveal about a patient, and costs some accuracy. Type required or optional:"""


def init(arguments: Namespace) -> None:
    home = LabHome(arguments.home)
    check_unused(home.folder)
    if unused := [word for word in arguments.overrides if not word.startswith("data.")]:
        raise UserError(f"`lab init` takes data.* settings only, not {unused[0]}. The rest is in the policy file.")
    dp = arguments.dp or ask(DP_QUESTION, "--dp required or --dp optional").lower()
    if dp not in ("required", "optional"):
        raise UserError("Answer required or optional. Nothing was made.")
    chosen = compose.settings(f"data.root={arguments.data}", *arguments.overrides)
    settings = compose.validated(
        LabSettings, {"name": arguments.name, "data": chosen.data, "policy": {"require_dp": dp == "required"}}
    )
    listing = list_either(settings.data)
    if home.folder.is_relative_to(listing.root):
        raise UserError(f"{home.folder} lies in the image folder, which is never written to. Give another --home.")
    inventory = take_inventory(listing.records, chosen.image)
    if settings.policy.require_dp:
        inventory.check_no_shared_images()
    home.create(settings)
    patients = f"{len(set(inventory.owners())):,} patients" if inventory.has_patients else "no patient ids"
    classes = some(sorted({name for record in inventory.records for name in record.names}), 20)
    print(f"{len(inventory.records):,} images, all readable; {patients}; classes {classes}.")
    if not inventory.has_patients:
        print("Without ids, splits are by image, patients cannot be protected and none can withdraw.")
    print(f"Read the policy in {home.policy_file}.")
    _show_card(home)


def _show_card(home: LabHome) -> None:
    print(f"Send {home.card_file} to the coordinator. It holds no secret.")
    print(f"Lab fingerprint: {home.card().fingerprint}")


def join(arguments: Namespace) -> None:
    home, federation = LabHome.open(arguments.home), FederationFile.read(arguments.file)
    question = "Phone the coordinator. What is the federation fingerprint?"
    federation.check_fingerprint(arguments.fingerprint or ask(question, "--fingerprint"))
    home.join(federation)
    print(f"Joined {federation.address}, with {', '.join(federation.roster)}.")
    print(f"Phone those labs too. Each must know of the others, and have the fingerprint {federation.fingerprint}.")


def renew(arguments: Namespace) -> None:
    home = LabHome.open(arguments.home)
    question = "New keys cut this lab off until the coordinator adds them and every lab joins again. Go on?"
    if not arguments.yes and ask(question, "--yes").lower() not in ("y", "yes"):
        raise UserError("Nothing was changed.")
    home.renew_keys()
    print("Made new keys. The coordinator revokes the old card and adds this one, and every lab joins again.")
    _show_card(home)


def start(arguments: Namespace) -> None:
    from fedsmear.client.deploy.serve import serve

    serve(LabHome.open(arguments.home))


def stop(arguments: Namespace) -> None:
    LabHome.open(arguments.home).service.stop()
    print("Stopped.")


def status(arguments: Namespace) -> None:
    home = LabHome.open(arguments.home)
    policy, store = home.settings().policy, home.store()
    print(f"Lab {home.card().name}, fingerprint {home.card().fingerprint}")
    if home.service.is_running() and home.status_file.exists():
        print("{state} Since {since}.".format(**json.loads(home.status_file.read_bytes())))
    else:
        print("Not running.")
    try:
        print(f"Federation fingerprint: {home.federation().fingerprint}")
    except UserError as error:
        print(error)
    spent = [each.epsilon for each in store.ledger.spent(policy.unit).values()]
    bounded = [epsilon for epsilon in spent if epsilon < float("inf")]
    if bounded:
        print(f"{len(bounded):,} patients have spent up to epsilon {max(bounded):g} of {policy.cap_epsilon:g}.")
    if len(spent) > len(bounded):
        print(f"{len(spent) - len(bounded):,} patients have no bound: a study without such a guarantee used them.")
    for entry in store.releases.verified()[-1:]:
        print(f"Last sent: {_describe(entry)}")
        if entry["outcome"] != "done" and store.errors.exists():
            print(f"Causes are in {store.errors}.")
    for code, page in home.approvals.waiting().items() if policy.approval else ():
        print(f"Waiting for approval: read {page}, then run `fedsmear lab approve {code}`.")
    for report in sorted(home.folder.glob("results/*/report.html"), key=lambda file: file.stat().st_mtime):
        print(f"Result: {report}")


def approve(arguments: Namespace) -> None:
    print(f"Approved the plan in {LabHome.open(arguments.home).approvals.approve(arguments.code)}.")


def _describe(entry: dict[str, object]) -> str:
    budget = "" if not entry["data"] else f", study epsilon {entry['epsilon']}" if entry["epsilon"] else ", no DP"
    outcome = "" if entry["outcome"] == "done" else f" ({entry['outcome']}: {entry['reason'] or 'not a sum'})"
    return f"{entry['at']} {entry['study'] or '-'} {entry['kind']}, {entry['bytes']:,} bytes{budget}{outcome}"


def log(arguments: Namespace) -> None:
    entries = LabHome.open(arguments.home).store().releases.verified()
    if arguments.receipt and arguments.receipt not in {entry["receipt"] for entry in entries}:
        raise UserError(
            "The release log does not hold this receipt: it is another lab's, or the log was cut or replaced."
        )
    if arguments.json:
        print(json.dumps(entries, indent=1))
        return
    for entry in entries:
        print(_describe(entry))
    print(
        f"The chain of {len(entries):,} entries is intact."
        + (f" Its head is {entries[-1]['receipt']}." if entries else "")
    )


def _show_studies(home: LabHome, patient: str) -> None:
    studies = home.store().ledger.studies_of(patient)
    print(f"Used by {len(studies)} {'study' if len(studies) == 1 else 'studies'}{':' if studies else '.'}")
    for study, when, unit, epsilon in studies:
        print(f"  {when} {study}, " + (f"epsilon {epsilon:g} by {unit}" if unit else "without DP"))


def _known_patient(home: LabHome, typed: str) -> str:
    """A typing mistake must not pass for a withdrawal."""
    patient, store = fold(typed), home.store()
    if patient not in store.patients.splits() | store.patients.withdrawn():
        records = list_either(home.settings().data).records
        if patient not in {fold(record.patient) for record in records if record.patient}:
            raise UserError(f"This lab has no patient {typed}.")
    return patient


def patient(arguments: Namespace) -> None:
    home = LabHome.open(arguments.home)
    known = _known_patient(home, arguments.id)
    if when := home.store().patients.withdrawn().get(known):
        print(f"Withdrew on {when}.")
    _show_studies(home, known)


def withdraw(arguments: Namespace) -> None:
    home = LabHome.open(arguments.home)
    known = _known_patient(home, arguments.id)
    home.store().patients.withdraw(known)
    home.store().forget_rows()
    home.mark_changed()
    print(f"{arguments.id} is left out from now on, in a running study too. Models already made are not changed.")
    _show_studies(home, known)


def purge(arguments: Namespace) -> None:
    home = LabHome.open(arguments.home)
    if (cache := home.store().cache).exists():
        shutil.rmtree(cache)
    home.mark_changed()
    print(f"Emptied {cache}. The ledger, the release log and results are kept.")
