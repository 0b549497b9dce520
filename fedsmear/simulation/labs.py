"""Labs on this machine: real gates, ledgers and logs, under a policy that fits the study."""

import os
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedsmear import plugins
from fedsmear.client.lab import Lab, LocalDataset
from fedsmear.client.patients import Patients
from fedsmear.client.policy import DEFAULT_CAP, Policy
from fedsmear.client.store import Store
from fedsmear.configs.schema import Settings
from fedsmear.files import make_folder
from fedsmear.models.compute import choose_device
from fedsmear.privacy.ledger import Ledger
from fedsmear.privacy.secure_aggregation import Masker
from fedsmear.simulation.shift import pace_of


def uses_secure_sums(settings: Settings) -> bool:
    privacy = settings.privacy
    return privacy.epsilon is not None if privacy.secure_sums is None else privacy.secure_sums


def store_of(stores: Path, lab: str) -> Path:
    return stores / quote(lab, safe=" ").replace(".", "%2E")


def shared_records(stores: Path) -> tuple[Ledger, Patients]:
    """One ledger and one list of splits for all: another seed or partition deals the same patients to other labs."""
    make_folder(stores, 0o700)
    return Ledger(stores / "ledger.sqlite"), Patients(stores / "patients.sqlite")


def simulated_labs(
    settings: Settings, dataset: Mapping[str, LocalDataset], stores: Path, secrets: Mapping[str, bytes] | None = None
) -> list[Lab]:
    """`secrets` are the labs' mask keys, for when several processes must agree on them."""
    keys = {name: X25519PrivateKey.from_private_bytes(secrets[name] if secrets else os.urandom(32)) for name in dataset}
    roster = {name: key.public_key().public_bytes_raw() for name, key in keys.items()}
    ledger, _ = shared_records(stores)

    def lab(number: int, name: str) -> Lab:
        return Lab(
            policy=_policy(settings),
            store=Store(store_of(stores, name), ledger),
            masker=Masker(name, keys[name], roster),
            load=lambda _: dataset[name],
            secret=f"{settings.seed} {number}".encode(),  # no secret here: the run must repeat
            device=choose_device(settings.device),
            pace=pace_of(settings, number, len(dataset)),
            seeded=True,
            gives_up_bounds=settings.lab.give_up_bounds,
        )

    return [lab(number, name) for number, name in enumerate(dataset)]


def _policy(settings: Settings) -> Policy:
    privacy, rules = settings.privacy, settings.lab
    # Labs that last only for this run have no lifetime to guard, so the run itself is their cap.
    studies = (settings.folds or 1) * (privacy.epsilon is not None and not rules.stores)
    return Policy(
        require_dp=privacy.epsilon is not None,
        unit=privacy.unit,
        cap_epsilon=rules.cap_epsilon or studies * (privacy.epsilon or 0) or DEFAULT_CAP.epsilon,
        cap_delta=rules.cap_delta or studies * privacy.delta or DEFAULT_CAP.delta,
        secure_sums=uses_secure_sums(settings),
        plugins=(*plugins.installed("strategies"), *plugins.installed("backbones")),
        min_cohort=rules.min_cohort,
        min_images=rules.min_images,
        min_patients=rules.min_patients,
        blur=False,
        answers_alone=privacy.epsilon is None,
    )
