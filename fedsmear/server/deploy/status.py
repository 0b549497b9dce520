"""Whether the coordinator runs, which labs are connected, and when its certificates end."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from fedsmear.transport.superlink.certificates import expiry
from fedsmear.transport.superlink.control_socket import LinkDown, link_status
from fedsmear.transport.superlink.home import CoordinatorHome

RENEW_WITHIN_DAYS = 30


@dataclass(frozen=True)
class LabStatus:
    """An enrolled lab. `clock` says what is wrong with its clock."""

    fingerprint: str
    connected: bool
    clock: str


@dataclass(frozen=True)
class Certificate:
    """When a certificate ends, and the command that renews it."""

    name: str
    until: datetime
    renewal: str

    @property
    def ends_soon(self) -> bool:
        """Whether it is time to renew it."""
        return (self.until - datetime.now(UTC)).days < RENEW_WITHIN_DAYS


@dataclass(frozen=True)
class Status:
    """A coordinator just now."""

    address: str
    fingerprint: str  # the federation's
    running: bool
    busy: bool  # with a study
    labs: dict[str, LabStatus]
    certificates: tuple[Certificate, ...]


def status_of(home: CoordinatorHome) -> Status:
    """Asks the running coordinator, if there is one."""
    link: dict[str, Any] = {}
    with suppress(LinkDown):
        link = link_status(home)
    labs = {}
    for name, card in home.cards().items():
        seen = link.get("labs", {}).get(name, {})
        labs[name] = LabStatus(card.fingerprint, seen.get("connected", False), seen.get("clock", ""))
    certificates = (
        Certificate("certificate", expiry(home.certificate.read_bytes()), "fedsmear coordinator renew"),
        Certificate("authority", expiry(home.authority.read_bytes()), "fedsmear coordinator renew --authority"),
    )
    federation = home.federation()
    return Status(federation.address, federation.fingerprint, bool(link), link.get("busy", False), labs, certificates)
