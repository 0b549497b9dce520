"""`fedsmear coordinator ...`"""

from argparse import Namespace

from fedsmear.cli.confirm import ask
from fedsmear.configs.validation import validated
from fedsmear.protocol.cards import LabCard
from fedsmear.transport.superlink.certificates import expiry
from fedsmear.transport.superlink.home import CoordinatorHome, CoordinatorSettings


def init(arguments: Namespace) -> None:
    """Makes the coordinator's folder."""
    classes = [name.strip() for name in arguments.classes.split(",")]
    given = {"address": arguments.address, "listen": arguments.listen, "classes": classes}
    home = CoordinatorHome(arguments.home)
    home.create(validated(CoordinatorSettings, given))
    print(f"Made the certificate authority and {home.settings_file}.")
    print("Next, add each lab's card with `fedsmear coordinator add-lab CARD`.")


def _show_federation(home: CoordinatorHome) -> None:
    print(f"Send {home.federation_file} to every lab, for `fedsmear lab join`.")
    print(f"Federation fingerprint: {home.federation().fingerprint}")


def add_lab(arguments: Namespace) -> None:
    """Enrols a lab, once its card matches the fingerprint that it gave by phone."""
    home, card = CoordinatorHome.open(arguments.home), LabCard.read(arguments.card)
    card.check_fingerprint(
        arguments.fingerprint or ask(f"Phone {card.name}. What is its lab fingerprint?", "--fingerprint")
    )
    home.add(card)
    print(f"Added {card.name}.")
    _show_federation(home)


def revoke(arguments: Namespace) -> None:
    """Removes a lab from the federation."""
    home = CoordinatorHome.open(arguments.home)
    home.revoke(arguments.name)
    print(f"Revoked {arguments.name}. It can no longer connect.")
    _show_federation(home)


def renew(arguments: Namespace) -> None:
    """Renews the server's certificate, and its authority if asked."""
    home = CoordinatorHome.open(arguments.home)
    before = home.federation_file.read_bytes()
    home.renew(arguments.authority)
    print(f"The new certificate lasts until {expiry(home.certificate.read_bytes()):%Y-%m-%d}.")
    if home.federation_file.read_bytes() != before:
        _show_federation(home)


def start(arguments: Namespace) -> None:
    """Listens for labs and works through the queue, until stopped."""
    home = CoordinatorHome.open(arguments.home)
    from fedsmear.server.deploy.queue import serve

    serve(home)


def stop(arguments: Namespace) -> None:
    """Stops a running coordinator."""
    CoordinatorHome.open(arguments.home).service.stop()
    print("Stopped.")


def status(arguments: Namespace) -> None:
    """Shows whether it runs, when its certificates end, and which labs are connected."""
    home = CoordinatorHome.open(arguments.home)
    from fedsmear.server.deploy.status import status_of

    found = status_of(home)
    doing = "not running" if not found.running else "running a study" if found.busy else "running, with no study"
    print(f"The coordinator for {found.address} is {doing}.")
    for each in found.certificates:
        print(f"Its {each.name} lasts until {each.until:%Y-%m-%d}." + f" Run `{each.renewal}`." * each.ends_soon)
    print(f"Federation fingerprint: {found.fingerprint}")
    for name, lab in found.labs.items():
        state = ", ".join(filter(None, ["connected" if lab.connected else "not connected", lab.clock]))
        print(f"  {name}: {state} ({lab.fingerprint})")


def run(arguments: Namespace) -> None:
    """Runs a study on the real labs, and prints its results."""
    home = CoordinatorHome.open(arguments.home)
    from fedsmear.cli.study import show_results
    from fedsmear.server.deploy.run import start as start_study

    show_results(*start_study(home, *arguments.overrides))
