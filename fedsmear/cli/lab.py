"""`fedsmear lab ...`"""

import json
import shutil
import sys
from argparse import Namespace

from fedsmear.cli.confirm import ask, confirm
from fedsmear.client.deploy.dataset import preview_dataset
from fedsmear.client.deploy.home import LabHome, LabSettings
from fedsmear.configs import compose
from fedsmear.data.inventory import read_owners, take_inventory
from fedsmear.data.npz import ArrayImage
from fedsmear.data.own_split import own_splits
from fedsmear.data.sources import list_either
from fedsmear.errors import UserError, some
from fedsmear.folders import check_unused
from fedsmear.privacy.ledger import Owners
from fedsmear.protocol.cards import FederationFile
from fedsmear.spelling import value_key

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
    if home.folder.is_relative_to(listing.root) and not isinstance(listing.records[0].path, ArrayImage):
        raise UserError(f"{home.folder} lies in the image folder, which is never written to. Give another --home.")
    inventory = take_inventory(listing.records, chosen.image)
    own_splits(inventory.records, inventory.groups)  # stops at a patient who is on two sides
    if settings.policy.require_dp:
        inventory.check_no_shared_images()
    home.create(settings)
    patients = f"{len(set(inventory.owners())):,} patients" if inventory.has_patients else "no patient ids"
    classes = some(sorted({name for record in inventory.records for name in record.names}), 20)
    print(f"{len(inventory.records):,} images, all readable; {patients}; classes {classes}.")
    if not inventory.has_patients:
        print("Without ids, splits are by image, patients cannot be protected and none can withdraw.")
    _warn_if_too_small(home)
    print(f"Read the policy in {home.policy_file}.")
    _show_card(home)


def _warn_if_too_small(home: LabHome) -> None:
    settings = home.settings()
    policy = settings.policy
    try:
        records = list_either(settings.data).records
        patients = len({record.patient or record.name for record in records})
        if policy.require_dp or (len(records) > 10 * policy.min_images and patients > 10 * policy.min_patients):
            return  # a large lab need not read its images again
        training = preview_dataset(settings.data, home.store(), home.keys().secret).splits["train"]
    except UserError as error:
        print(f"Its data needs mending: {error}")
        return
    if shortfall := policy.shortfall(training):
        print(f"Too small for its floor. {shortfall}")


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
    _warn_if_too_small(home)


def renew(arguments: Namespace) -> None:
    home = LabHome.open(arguments.home)
    question = "New keys cut this lab off until the coordinator adds them and every lab joins again. Go on?"
    if not arguments.yes:
        confirm(question)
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
    for study in home.approvals.waiting(policy):
        if study.obstacle:
            print(f"A study waits that cannot run here. {study.obstacle} Mend that, or tell the coordinator.")
            continue
        print(f"Waiting for approval: read {study.page}, then run `fedsmear lab approve {study.code}`.")
        if study.losing_bounds:
            print(
                f"  It has no DP: {study.losing_bounds:,} patients would lose their bound, which needs its own consent."
            )
    for report in sorted(home.folder.glob("results/*/report.html"), key=lambda file: file.stat().st_mtime):
        print(f"Result: {report}")


def approve(arguments: Namespace) -> None:
    study = LabHome.open(arguments.home).approvals.find(arguments.code)
    if (count := study.losing_bounds) and arguments.give_up_bounds != count:
        question = (
            f"This study has no DP, so {count:,} patients lose the bound that private studies have kept, for good.\n"
            "Type their number to consent:"
        )
        if ask(question, f"--give-up-bounds {count}").replace(",", "") != str(count):
            raise UserError("Nothing was approved.")
    study.approve(count)
    print(f"Approved the plan in {study.page}.")
    if not study.is_awaited():
        print("The coordinator is not waiting for it just now. It runs only if the coordinator resumes it.")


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


def _show_studies(home: LabHome, patient: str, owners: Owners) -> None:
    studies = home.store().ledger.studies_of(patient, owners)
    print(f"Used by {len(studies)} {'study' if len(studies) == 1 else 'studies'}{':' if studies else '.'}")
    for study, when, unit, epsilon in studies:
        print(f"  {when} {study}, " + (f"epsilon {epsilon:g} by {unit}" if unit else "without DP"))


def _known_patient(home: LabHome, typed: str) -> tuple[str, Owners]:
    """The patient's name in the ledger, and the images they hold. A typing mistake must not pass for a withdrawal."""
    key, store = value_key(typed), home.store()
    recorded = [name for name in store.patients.splits() | store.patients.withdrawn() if value_key(name) == key]
    try:
        records = list_either(home.settings().data).records
    except UserError:
        if not recorded:
            raise
        records = []  # data that needs mending must not hold up a withdrawal
    owners = dict(read_owners(record for record in records if record.patient and value_key(record.patient) == key))
    if not (recorded or owners):
        raise UserError(f"This lab has no patient {typed}.")
    return [*owners.values(), *recorded][0], owners


def patient(arguments: Namespace) -> None:
    home = LabHome.open(arguments.home)
    known, owners = _known_patient(home, arguments.id)
    if when := home.store().patients.withdrawn(owners).get(known):
        print(f"Withdrew on {when}.")
    _show_studies(home, known, owners)


def withdraw(arguments: Namespace) -> None:
    home = LabHome.open(arguments.home)
    known, owners = _known_patient(home, arguments.id)
    if sys.stdin.isatty() and not arguments.yes:
        confirm(f"Withdraw {arguments.id}, who has {len(owners):,} images here? This cannot be undone. Type yes or no:")
    store = home.store()
    store.patients.withdraw(known, {*owners, *store.ledger.images_of(known)})
    store.forget_rows()
    home.mark_changed()
    print(f"{arguments.id} is left out from now on, in a running study too. Models already made are not changed.")
    print("Other hospitals keep their own records. If this patient attends another, they must withdraw there too.")
    _show_studies(home, known, owners)


def purge(arguments: Namespace) -> None:
    home = LabHome.open(arguments.home)
    if (cache := home.store().cache).exists():
        shutil.rmtree(cache)
    home.mark_changed()
    print(f"Emptied {cache}. The ledger, the release log and results are kept.")
