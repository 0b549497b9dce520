"""The lab's policy and federation."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from starlette.responses import Response

from fedsmear.client.deploy import joining
from fedsmear.client.deploy.home import LabHome
from fedsmear.client.deploy.policy_changes import PLACES, Unconfirmed, by_heading, change_policy, policy_settings
from fedsmear.console.lab.data import start_reading
from fedsmear.console.section import Section
from fedsmear.console.visit import Visit
from fedsmear.errors import UserError, some
from fedsmear.protocol.cards import FederationFile

section = Section[LabHome]("Policy", "/policy")
Content = TypeVar("Content")


def _or_fault(read: Callable[[], Content]) -> tuple[Content | None, str]:
    """What a file holds, or else why it cannot be read. One broken file must not hide the rest of the page."""
    try:
        return read(), ""
    except UserError as error:
        return None, str(error)


@section.page()
def policy(visit: Visit[LabHome]) -> Response:
    """Each setting in plain words."""
    settings, fault = _or_fault(visit.home.settings)
    return visit.render("lab/policy.html", settings=settings, fault=fault, groups=by_heading(), places=PLACES)


@section.action("/change", back=policy)
def change(visit: Visit[LabHome]) -> Response:
    """Saves the fields that were edited, so that a form left open undoes nobody's change."""
    # The data's place is not among them, or the console could be made to show any image on this machine.
    offered = [key for key in policy_settings() if key in visit.form and key not in PLACES]
    typed = {key: visit.text(key) for key in offered if visit.text(key) != visit.text(f"was-{key}", "\0")}
    try:
        changes = change_policy(visit.home, typed, confirmed=bool(visit.text("sure")))
    except Unconfirmed as unconfirmed:
        return visit.render("lab/weaken.html", changes=unconfirmed.changes, typed=typed)
    if not changes:
        return visit.done(section.path, "Nothing was changed.")
    start_reading(visit.console)
    return visit.done(section.path, f"Saved: {some([each.setting.title for each in changes])}.")


@section.page("/federation")
def federation(visit: Visit[LabHome]) -> Response:
    """The lab's card, and the federation that it has joined."""
    joined, fault = _or_fault(visit.home.federation) if visit.home.has_joined() else (None, "")
    return visit.render("lab/federation.html", card=visit.home.card(), joined=joined, fault=fault)


@section.page("/card.json")
def card(visit: Visit[LabHome]) -> Response:
    """The lab's card, to send to the coordinator."""
    headers = {"Content-Disposition": 'attachment; filename="card.json"'}
    return Response(visit.home.card_file.read_bytes(), media_type="application/json", headers=headers)


@section.action("/join", back=federation)
def join(visit: Visit[LabHome]) -> Response:
    """Joins the federation in an uploaded file."""
    if not (files := visit.files("file")):
        raise UserError("Choose the federation.json that the coordinator sent.")
    sent = FederationFile.parse(files[0].file.read(), Path("That file"))
    joining.join(visit.home, sent, visit.text("fingerprint"))
    return visit.done(f"{section.path}/federation", "Joined. Now phone the other labs, and compare the fingerprint.")
