"""`fedsmear lab ...`"""

from argparse import Namespace

from fedsmear.cli.confirm import confirm
from fedsmear.cli.lab_studies import describe_entry
from fedsmear.client.deploy import operations
from fedsmear.client.deploy.budgets import room, spending
from fedsmear.client.deploy.home import LabHome
from fedsmear.errors import UserError


def start(arguments: Namespace) -> None:
    """Connects and answers until stopped."""
    from fedsmear.client.deploy.serve import serve

    serve(LabHome.open(arguments.home))


def stop(arguments: Namespace) -> None:
    """Stops a running lab."""
    LabHome.open(arguments.home).service.stop()
    print("Stopped.")


def status(arguments: Namespace) -> None:
    """Shows the connection, budgets, the last release, waiting studies and results."""
    home = LabHome.open(arguments.home)
    policy, store = home.settings().policy, home.store()
    print(f"Lab {home.card().name}, fingerprint {home.card().fingerprint}")
    state = operations.connection(home)
    print("{state} Since {since}.".format(**state) if state else "Not running.")
    try:
        print(f"Federation fingerprint: {home.federation().fingerprint}")
    except UserError as error:
        print(error)
    bounded, unbounded = operations.budget_use(home)
    if bounded:
        print(f"{len(bounded):,} patients have spent up to {spending(set(bounded), policy.cap)}.")
        print(f"  {room(set(bounded), policy.cap, 'All of them')}")
    if unbounded:
        print(f"{unbounded:,} patients have no bound: a study without such a guarantee used them.")
    if entry := store.releases.last_sent():
        print(f"Last sent: {describe_entry(entry)}")
        if entry["outcome"] != "done" and store.errors.exists():
            print(f"Causes are in {store.errors}.")
    for study in home.approvals.waiting(policy):
        if study.obstacle:
            print(f"A study waits that cannot run here. {study.obstacle} Mend that, or tell the coordinator.")
            print(f'  `fedsmear lab decline {study.code} --reason "..." --share-reason` does that.')
            continue
        print(f"Waiting for approval: read {study.page}, then run `fedsmear lab approve {study.code}`.")
        if (shown := study.shown()) and shown.description.title:
            print(f"  The coordinator calls it: {shown.description.title}")
        if count := study.losing_bounds:
            print(f"  It has no DP: {count:,} patients would lose their bound, which needs its own consent.")
    for report in operations.reports(home):
        print(f"Result: {report}")


def compare(arguments: Namespace) -> None:
    """Works out whether a study helped this lab, and prints the answer."""
    from fedsmear.client.deploy.comparison import compare_at_lab
    from fedsmear.client.results import NOTHING_TO_COMPARE
    from fedsmear.report.benefit import lines

    benefit, page = compare_at_lab(LabHome.open(arguments.home), arguments.study)
    told = [*lines(benefit), benefit["remark"]] if benefit else [NOTHING_TO_COMPARE]
    print(*filter(None, told), f"Nothing was sent. Report: {page}", sep="\n")


def purge(arguments: Namespace) -> None:
    """Empties the lab's cache."""
    cache = operations.purge_cache(LabHome.open(arguments.home))
    print(f"Emptied {cache}. The index of images is gone too. The ledger, the release log and results are kept.")


def show_card(home: LabHome) -> None:
    """Says what to send to the coordinator, and the fingerprint to read out."""
    print(f"Send {home.card_file} to the coordinator. It holds no secret.")
    print(f"Lab fingerprint: {home.card().fingerprint}")


def renew(arguments: Namespace) -> None:
    """Makes new keys, after asking."""
    home = LabHome.open(arguments.home)
    question = "New keys cut this lab off until the coordinator adds them and every lab joins again. Go on?"
    if not arguments.yes:
        confirm(question)
    home.renew_keys()
    print("Made new keys. The coordinator revokes the old card and adds this one, and every lab joins again.")
    show_card(home)
