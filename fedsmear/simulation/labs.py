"""Labs on this machine: real gates, ledgers and logs, under a policy that fits the study."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from urllib.parse import quote

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedsmear import plugins
from fedsmear.client.gate import Gate
from fedsmear.client.lab import Lab, LocalDataset
from fedsmear.client.patients import PatientRecords
from fedsmear.client.policy import Policy
from fedsmear.client.store import Store
from fedsmear.configs.schema import Settings
from fedsmear.errors import Refusal, UserError, brief, printable
from fedsmear.faults import Damaged, DiskFull, as_fault
from fedsmear.files import make_folder
from fedsmear.models.compute import choose_device
from fedsmear.privacy.filter import DEFAULT_CAP
from fedsmear.privacy.ledger import Ledger
from fedsmear.privacy.secure_aggregation import Masker
from fedsmear.protocol.messages import Reply
from fedsmear.protocol.plan import Plan
from fedsmear.server.client_manager import StudyFailed
from fedsmear.simulation.shift import handlers_of, pace_of
from fedsmear.user_code import CodeError

MOST_MASKED = 50  # labs, by default. One secure sum then takes seconds, and its time grows with the cube
# A reply carries only text, on Ray too, so the faults that callers tell apart are known again by their words.
FAULTS = {DiskFull: re.compile(r"Cannot write .* full \(.*"), Damaged: re.compile(r"(?<=study: ).* is damaged\b.*")}
_MISTAKES: ContextVar[list[CodeError]] = ContextVar("mistakes")  # in the user's code, at labs in this process


def uses_secure_sums(settings: Settings, labs: int) -> bool:
    """Whether a simulation masks: as privacy.secure_sums says, or else under DP, unless that is slow and needless."""
    privacy = settings.privacy
    if privacy.secure_sums is not None:
        return privacy.secure_sums
    return privacy.epsilon is not None and (privacy.shared or labs <= MOST_MASKED)


def note_on_masks(plan: Plan) -> str:
    """What to tell a user who simulates more labs than masks suit, if anything."""
    if (labs := len(plan.labs)) <= MOST_MASKED:
        return ""
    if plan.secure_sums:
        return f"Secure sums join every pair of labs, so among {labs:,} they will take most of the time."
    return plan.private * (
        f"Secure sums are off, since among {labs:,} labs they would take most of the time. The model and epsilon do "
        "not depend on them. privacy.secure_sums=true turns them on."
    )


def store_of(stores: Path, lab: str) -> Path:
    """A lab's folder in `stores`, under a name that is safe as a path."""
    return stores / quote(lab, safe=" ").replace(".", "%2E")


def shared_records(stores: Path) -> tuple[Ledger, PatientRecords]:
    """One ledger and one list of splits for all: another seed or partition deals the same patients to other labs."""
    make_folder(stores, 0o700)
    return Ledger(stores / "ledger.sqlite"), PatientRecords(stores / "patients.sqlite")


def stores_for(stores: Path, labs: Iterable[str]) -> list[Store]:
    """The labs' stores in the folder `stores`."""
    ledger, _ = shared_records(stores)
    return [Store(store_of(stores, name), ledger) for name in labs]


class LabMaker:
    """Makes a study's labs by their numbers. A copy in another process makes the same ones, with the same mask keys."""

    def __init__(self, settings: Settings, names: Sequence[str]) -> None:
        self.names, self._settings, self._policy = names, settings, _policy(settings, len(names))
        keys = {name: X25519PrivateKey.generate() for name in names}
        self._keys = {name: key.private_bytes_raw() for name, key in keys.items()}
        self._roster = {name: key.public_key().public_bytes_raw() for name, key in keys.items()}

    def lab(self, number: int, store: Store, held: LocalDataset) -> Lab:
        """The lab, on the device that the settings choose on this machine."""
        name, settings = self.names[number], self._settings
        return Lab(
            policy=self._policy,
            store=store,
            masker=Masker(name, X25519PrivateKey.from_private_bytes(self._keys[name]), self._roster),
            load=lambda _: held,
            secret=f"{settings.seed} {number}".encode(),  # no secret here: the run must repeat
            device=choose_device(settings.device),
            pace=pace_of(settings, number, len(self.names)),
            seeded=True,
            gives_up_bounds=settings.lab.give_up_bounds,
        )

    def gate(self, number: int, store: Store, held: LocalDataset) -> Gate:
        """The lab's gate, as `gates_for` makes it."""
        return SimulatedGate(self.lab(number, store, held), handlers_of(self._settings, number, len(self.names)))


def simulated_labs(settings: Settings, dataset: Mapping[str, LocalDataset], stores: Path) -> list[Lab]:
    """A lab for each local data set."""
    maker, own = LabMaker(settings, list(dataset)), zip(stores_for(stores, dataset), dataset.values(), strict=True)
    return [maker.lab(number, store, held) for number, (store, held) in enumerate(own)]


def _policy(settings: Settings, labs: int) -> Policy:
    privacy, rules = settings.privacy, settings.lab
    # Labs that last only for this run have no lifetime to guard, so the run itself is their cap.
    studies = (settings.folds or 1) * (privacy.epsilon is not None and not rules.stores)
    return Policy(
        require_dp=privacy.epsilon is not None,
        unit=privacy.unit,
        cap_epsilon=rules.cap_epsilon or studies * (privacy.epsilon or 0) or DEFAULT_CAP.epsilon,
        cap_delta=rules.cap_delta or studies * privacy.delta or DEFAULT_CAP.delta,
        secure_sums=uses_secure_sums(settings, labs),
        plugins=(*plugins.installed("strategies"), *plugins.installed("backbones"), *plugins.installed("hooks")),
        min_cohort=rules.min_cohort,
        shared_noise=True,
        min_colluders=0,
        min_images=rules.min_images,
        min_patients=rules.min_patients,
        blur=False,
        answers_alone=privacy.epsilon is None,
    )


class SimulatedGate(Gate):
    """A gate whose replies give the cause of a failure, since a simulated lab's images are the user's own."""

    def _notice_of(self, error: Exception) -> Reply:
        notice = super()._notice_of(error)
        if isinstance(error, CodeError):
            _MISTAKES.get([]).append(error)
        return notice if isinstance(error, Refusal) else notice.model_copy(update={"reason": self._cause(error)})

    def _unlogged(self, error: OSError) -> Reply:
        return Reply(outcome="failed", reason=self._cause(error))

    def _cause(self, error: Exception) -> str:
        plain = as_fault(error) or (error if isinstance(error, UserError) else None)
        text = plain or f"{type(error).__name__}: {brief(error)}. The traceback is in {self.lab.store.errors}"
        return printable(brief(text, 1000))  # as a reply allows


def gates_for(labs: Sequence[Lab], settings: Settings) -> list[Gate]:
    """A gate for each lab, with a poisoned one's handlers."""
    return [SimulatedGate(lab, handlers_of(settings, number, len(labs))) for number, lab in enumerate(labs)]


@contextmanager
def lab_faults() -> Iterator[None]:
    """Raises a lab's full disk or damaged file as this machine's own, and a mistake in the user's code as it was."""
    token = _MISTAKES.set(mistakes := list[CodeError]())
    try:
        yield
    except StudyFailed as failure:
        if mistakes:
            raise mistakes[0] from mistakes[0].__cause__
        for kind, words in FAULTS.items():
            if found := words.search(str(failure)):
                raise kind(found[0]) from failure
        raise
    finally:
        _MISTAKES.reset(token)
