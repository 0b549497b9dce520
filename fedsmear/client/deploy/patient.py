"""One of a lab's patients: looking them up, what studies have cost them, and their withdrawal."""

from dataclasses import dataclass, replace
from functools import cached_property

from fedsmear.client.deploy.budgets import room, spending
from fedsmear.client.deploy.home import LabHome
from fedsmear.client.deploy.labels import Labels
from fedsmear.client.deploy.studies import title_of
from fedsmear.client.policy import Policy
from fedsmear.client.store import Store
from fedsmear.data.inventory import read_owners
from fedsmear.data.sources import list_either
from fedsmear.errors import UserError
from fedsmear.privacy.filter import Account
from fedsmear.privacy.ledger import Owners
from fedsmear.report.wording import meaning_of
from fedsmear.spelling import fold, value_key

AFTER_WITHDRAWAL = (
    "is left out from now on, in a running study too. Models already made are not changed.\n"
    "Other hospitals keep their own records. If this patient attends another, they must withdraw there too."
)


@dataclass(frozen=True)
class Use:
    """A study that used a patient, and in words what it cost them."""

    study: str
    title: str  # empty if it has none
    when: str
    cost: str


@dataclass(frozen=True)
class Patient:
    """A patient, by their name in the ledger, with their images."""

    home: LabHome
    store: Store
    name: str
    images: Owners

    def studies(self) -> list[Use]:
        """The studies that used them, oldest first."""
        uses = []
        for study, when, unit, epsilon in self.store.ledger.studies_of(self.name, self.images):
            trust = self.store.ledger.trust(study)
            shared = f", noise shared among {trust.labs} or more labs, of which {trust.colluders} may collude"
            cost = f"epsilon {epsilon:g} by {unit}" if unit else "without DP"
            uses.append(Use(study, title_of(self.home, study), when, cost + shared * (trust.noise == "shared")))
        return uses

    @cached_property
    def _policy(self) -> Policy:
        return self.home.settings().policy

    @cached_property
    def account(self) -> Account:
        """What they have spent, in the unit of the lab's policy."""
        return self.store.ledger.account_of(self.name, self._policy.unit, self.images)

    def budget(self) -> str:
        """What they have spent and can still afford, in words. It is empty if no study has used them."""
        account, cap = self.account, self._policy.cap
        if not account.is_bounded:
            return "They have no bound: a study without such a guarantee used them."
        if account == Account():
            return ""
        spent = f"In all they have spent {spending([account], cap)}."
        return spent if self.withdrew_on() else f"{spent} {room([account], cap, 'They')}"

    def meaning(self) -> str:
        """What their spending means for them. It is empty without a bound."""
        account, policy = self.account, self._policy
        if not account.is_bounded or account == Account():
            return ""
        spent = account.spent(policy.cap)
        return meaning_of(spent.epsilon, spent.delta, policy.unit)

    def withdrew_on(self) -> str | None:
        """When they withdrew, if they did."""
        return self.store.patients.withdrawn(self.images).get(self.name)

    def withdraw(self) -> None:
        """Leaves them out for good, in a running study too. They must come from `find_patient`."""
        self.store.patients.withdraw(self.name, {*self.images, *self.store.ledger.images_of(self.name)})
        self.store.forget_rows()
        self.home.mark_changed()
        self.home.index.forget([self.name])
        self.home.pages.forget(self.name)
        Labels(self.home).erase_withdrawn()


def indexed_patient(home: LabHome, typed: str) -> Patient | None:
    """The patient with that id as the index or the lab's records know them. It is quick, and may be out of date."""
    store, key = home.store(), value_key(typed)
    if images := {image.digest: fold(str(image.patient)) for image in home.index.images_of(typed)}:
        return Patient(home, store, next(iter(images.values())), images)
    recorded = [name for name in store.patients.splits() | store.patients.withdrawn() if value_key(name) == key]
    recorded += [fold(kept.patient) for kept in home.pages.of_patient(typed)]
    return next((Patient(home, store, name, {}) for name in recorded), None)


def find_patient(home: LabHome, typed: str) -> Patient:
    """The patient with that id, however it is spelt, with the images that they have in the data now.

    An unknown one is refused, or a slip would pass for withdrawal.
    """
    key, known = value_key(typed), indexed_patient(home, typed)
    try:
        records = list_either(home.settings().data).records
        owners = dict(read_owners(each for each in records if each.patient and value_key(each.patient) == key))
    except (UserError, OSError):
        if not known:
            raise
        return known  # data that needs mending must not hold up a withdrawal
    if owners:
        return Patient(home, home.store(), next(iter(owners.values())), owners)
    if not known:
        raise UserError(f"This lab has no patient {typed}.")
    return replace(known, images={})  # what the index has for them may be another's by now
