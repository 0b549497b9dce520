"""A lab's folder: its policy, keys and pinned federation. Only its owner can enter it."""

import hashlib
import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Self

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedsmear.client.deploy.approval import Approvals
from fedsmear.client.deploy.index import ImageIndex
from fedsmear.client.deploy.kept_pages import KeptPages
from fedsmear.client.policy import Policy
from fedsmear.client.store import Store
from fedsmear.configs.base import Device, Frozen
from fedsmear.configs.data import DataSettings
from fedsmear.configs.validation import read_settings
from fedsmear.errors import UserError
from fedsmear.faults import WRONG_SHAPE, Damaged
from fedsmear.files import read_versioned, write_atomically, write_json
from fedsmear.folders import filling
from fedsmear.protocol.cards import FederationFile, LabCard, LabName
from fedsmear.service import Service

FORMAT = 1
POLICY_TEMPLATE = Path(__file__).with_name("policy.yaml")
PEM = serialization.Encoding.PEM


class LabSettings(Frozen):
    """What policy.yaml holds."""

    format: int = FORMAT
    name: LabName
    data: DataSettings
    device: Device = "auto"
    policy: Policy


@dataclass(frozen=True)
class Keys:
    """A lab's secrets: `node` signs its calls, and `mask` agrees masks with its peers."""

    node: ec.EllipticCurvePrivateKey
    mask: X25519PrivateKey
    secret: bytes  # behind splits, batches, shuffles and blurring


class LabHome:
    """The files in a lab's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().resolve()
        self.policy_file, self.card_file = self.folder / "policy.yaml", self.folder / "card.json"
        self._keys_file, self._federation_file = self.folder / "keys.json", self.folder / "federation.json"
        self.status_file = self.folder / "status.json"
        self.approvals, self.service = Approvals(self.folder / "approvals"), Service(self.folder)
        self.index = ImageIndex(self.folder / "index")
        self.pages = KeptPages(self.folder / "cache" / "pages")

    @classmethod
    def open(cls, folder: Path) -> Self:
        """The home in `folder`, which must have been created."""
        home = cls(folder)
        if not home.policy_file.exists():
            raise UserError(f"{home.folder} is not a lab's folder. Run `fedsmear lab init`, or give --home.")
        return home

    def create(self, settings: LabSettings, add: Callable[["LabHome"], object] = lambda _: None) -> None:
        """Fills a new folder with the policy, keys, a card and what `add` writes into its draft."""
        values = settings.data.model_dump(mode="json") | settings.policy.model_dump() | {"name": settings.name}
        template = Template(POLICY_TEMPLATE.read_text())
        text = template.substitute({key: json.dumps(value, ensure_ascii=False) for key, value in values.items()})
        with filling(self.folder, last=self.policy_file.name, private=True) as folder:
            draft = LabHome(folder)
            draft._write_keys(settings.name, secrets.token_bytes(32))
            write_atomically(draft.policy_file, text.encode())
            add(draft)

    def renew_keys(self) -> None:
        """Makes new keys and a new card. The secret stays, so that no patient changes split."""
        self._write_keys(self.settings().name, self.keys().secret)

    def _write_keys(self, name: str, secret: bytes) -> None:
        node, mask = ec.generate_private_key(ec.SECP384R1()), X25519PrivateKey.generate()
        node_pem = node.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        keys = {
            "format": FORMAT,
            "node": node_pem.decode(),
            "mask": mask.private_bytes_raw().hex(),
            "secret": secret.hex(),
        }
        write_atomically(self._keys_file, json.dumps(keys).encode(), mode=0o600)
        public = node.public_key().public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
        LabCard(name=name, node_key=public.decode(), mask_key=mask.public_key().public_bytes_raw().hex()).write(
            self.card_file
        )

    def keys(self) -> Keys:
        """Reads keys.json."""
        stored = read_versioned(self._keys_file, FORMAT)
        try:
            node = serialization.load_pem_private_key(stored["node"].encode(), None)
            mask = X25519PrivateKey.from_private_bytes(bytes.fromhex(stored["mask"]))
            secret = bytes.fromhex(stored["secret"])
        except WRONG_SHAPE as error:
            raise Damaged(f"{self._keys_file} is damaged. Restore it from a backup.") from error
        assert isinstance(node, ec.EllipticCurvePrivateKey)
        return Keys(node, mask, secret)

    def settings(self) -> LabSettings:
        """Reads policy.yaml."""
        return read_settings(LabSettings, self.policy_file, FORMAT)

    def card(self) -> LabCard:
        """The lab's name and public keys, as sent to the coordinator."""
        return LabCard.read(self.card_file)

    def join(self, federation: FederationFile) -> None:
        """Pins a federation, which must list this lab's key."""
        card = self.card()
        if federation.roster.get(card.name) != card.mask_key:
            raise UserError(
                f"This federation does not list {card.name}'s key. Send {self.card_file} to the coordinator."
            )
        federation.write(self._federation_file)

    def has_joined(self) -> bool:
        """Whether a federation is pinned."""
        return self._federation_file.exists()

    def federation(self) -> FederationFile:
        """The pinned federation."""
        if not self.has_joined():
            raise UserError("This lab has not joined a federation. Run `fedsmear lab join FILE`.")
        return FederationFile.read(self._federation_file)

    def store(self) -> Store:
        """The lab's durable state."""
        return Store(self.folder)

    def mark_changed(self) -> None:
        """Makes a running lab read its data again."""
        write_atomically(self.folder / "changed", secrets.token_bytes(8))

    def stamp(self) -> list[bytes]:
        """A value that differs whenever a running lab must start afresh."""
        files = (self.policy_file, self._federation_file, self._keys_file, self.folder / "changed")
        return [file.read_bytes() if file.exists() else b"" for file in files]

    def report_status(self, **status: str) -> None:
        """Writes status.json, which `fedsmear lab status` shows."""
        write_json(self.status_file, status)


def settings_digest(settings: LabSettings) -> str:
    """A digest of the settings that bear on a reading."""
    policy = settings.policy
    return hashlib.sha256(ascii((settings.data, policy.require_dp, policy.floor, policy.blur)).encode()).hexdigest()
