"""The coordinator's folder: its settings, certificates and the labs' cards. Only its owner can enter it."""

import json
from pathlib import Path
from typing import Self

from pydantic import Field

from fedsmear.configs.base import Frozen
from fedsmear.configs.validation import read_settings
from fedsmear.errors import UserError, some
from fedsmear.files import flush, make_folder, write_atomically
from fedsmear.folders import filling
from fedsmear.protocol.cards import Address, FederationFile, LabCard, host_and_port
from fedsmear.service import Service
from fedsmear.transport.superlink import certificates

FORMAT = 1
SETTINGS = """\
format: 1
# What labs dial. After changing the host, run `fedsmear coordinator renew` and send the labs the new file.
address: {address}
# Where to listen, if not on every interface at that port. A loopback address listens on loopback only.
listen: {listen}
# The studies' classes, unless a run gives classes=[...]. Labs map their own names to these.
classes: {classes}
# Larger messages are refused.
max_message_mb: {max_message_mb}
"""


class Unavailable(UserError):
    """The coordinator is not running, or is busy, which is no fault of a study's."""


class CoordinatorSettings(Frozen):
    """What coordinator.yaml holds."""

    format: int = FORMAT
    address: Address
    listen: Address | None = None
    classes: tuple[str, ...] = Field(min_length=1)
    max_message_mb: int = Field(2000, ge=1)

    def where_to_listen(self) -> tuple[str, int]:
        """The host and port to bind: `listen` if given, loopback for a loopback address, or else every interface."""
        host, port = host_and_port(self.listen or self.address)
        local = host in ("localhost", "::1") or host.startswith("127.")
        return host if self.listen or local else "0.0.0.0", port


class CoordinatorHome:
    """The files in a coordinator's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().resolve()
        self.settings_file, self.federation_file = self.folder / "coordinator.yaml", self.folder / "federation.json"
        self.authority, self.certificate = self.folder / "authority.pem", self.folder / "server.pem"
        self.control_socket, self.service = self.folder / "desk", Service(self.folder)

    @classmethod
    def open(cls, folder: Path) -> Self:
        """The home in `folder`, which must have been created."""
        home = cls(folder)
        if not home.settings_file.exists():
            raise UserError(
                f"{home.folder} is not a coordinator's folder. Run `fedsmear coordinator init`, or give --home."
            )
        return home

    def create(self, settings: CoordinatorSettings) -> None:
        """Fills a new folder with the settings, an authority and a certificate."""
        values = {key: json.dumps(value, ensure_ascii=False) for key, value in settings}
        with filling(self.folder, last=self.settings_file.name, private=True) as folder:
            draft = CoordinatorHome(folder)
            write_atomically(draft.settings_file, SETTINGS.format(**values).encode())
            draft.renew(authority=True)

    def settings(self) -> CoordinatorSettings:
        """Reads coordinator.yaml."""
        return read_settings(CoordinatorSettings, self.settings_file, FORMAT)

    def renew(self, authority: bool = False) -> None:
        """Issues a new certificate, under a new authority if asked, and rewrites federation.json."""
        host, _ = host_and_port(self.settings().address)
        if authority:
            write_atomically(self.authority, certificates.new_authority(), mode=0o600)
        certificate = certificates.new_server_certificate(self.authority.read_bytes(), host)
        write_atomically(self.certificate, certificate, mode=0o600)
        self._publish()

    def cards(self) -> dict[str, LabCard]:
        """The enrolled labs' cards, by name."""
        cards = [LabCard.read(file) for file in (self.folder / "labs").glob("[!.]*.json")]
        return {card.name: card for card in sorted(cards, key=lambda card: card.name)}

    def add(self, card: LabCard) -> None:
        """Enrols a lab, unless its key was revoked, or another lab has its name or a key."""
        revoked = [LabCard.read(file) for file in (self.folder / "revoked").glob("[!.]*.json")]
        if any(card.node_key == old.node_key for old in revoked):
            raise UserError(f"This key of {card.name} was revoked. The lab makes new keys with `fedsmear lab renew`.")
        for other in self.cards().values():
            shared_keys = {other.node_key, other.mask_key} & {card.node_key, card.mask_key}
            if other != card and (shared_keys or other.name.casefold() == card.name.casefold()):
                raise UserError(f"{other.name} already has this name or key. To replace it, revoke it first.")
        card.write(self.folder / "labs" / f"{card.fingerprint}.json")
        self._publish()

    def revoke(self, name: str) -> None:
        """Removes a lab, and bars its node key for good."""
        cards = self.cards()
        if name not in cards:
            raise UserError(f"There is no lab {name}. The labs are: {some(list(cards), 20) or 'none'}.")
        file = f"{cards[name].fingerprint}.json"
        make_folder(self.folder / "revoked")
        (self.folder / "labs" / file).replace(self.folder / "revoked" / file)
        flush(self.folder / "revoked")
        flush(self.folder / "labs")
        self._publish()

    def federation(self) -> FederationFile:
        """What labs pin: the address, the authority and the roster of mask keys."""
        return FederationFile(
            address=self.settings().address,
            authority=certificates.public_part(self.authority.read_bytes()),
            roster={name: card.mask_key for name, card in self.cards().items()},
        )

    def _publish(self) -> None:
        self.federation().write(self.federation_file)
