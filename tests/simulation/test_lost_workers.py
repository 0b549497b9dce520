"""Labs whose gates reach their stores only as a Ray worker's do, and whose workers die at any point. Without Ray."""

import pickle
from collections import defaultdict
from itertools import count

import pytest

import fedsmear
from fedsmear.client.store import Store
from fedsmear.privacy.ledger import Ledger
from fedsmear.simulation import run as simulation
from fedsmear.simulation.labs import LabMaker, stores_for
from fedsmear.simulation.ray import Records, gate_on_worker
from fedsmear.stopping import Cancelled
from fedsmear.tasks.classification.task import PRIVATE_CENSUS
from fedsmear.transport.embedded import EmbeddedGrid
from tests.helpers import TINY, federation_of, files_in, opened_study


class MortalLab:
    """A lab whose worker dies after each of `lives` many calls to the driver in turn, and then lasts."""

    def __init__(self, maker, number, records, lives, nowhere):
        self.name, self._records, self._lives = maker.names[number], records, lives
        self._new_gate = lambda: gate_on_worker(pickle.loads(pickle.dumps(maker)), nowhere, number, self._at_driver)
        self._gate = None

    def handle(self, packet):
        self._open, lives = Records(*self._records), iter(self._lives(packet))
        while True:
            self._left = next(lives, float("inf"))
            try:
                self._gate = self._gate or self._new_gate()
                return self._gate.handle(packet)
            except Cancelled:
                self._gate = None

    def _at_driver(self, *call):
        if not self._left:
            raise Cancelled
        self._left -= 1
        function, *arguments = pickle.loads(pickle.dumps(call))
        value = pickle.loads(pickle.dumps(function(self._open, *arguments)))
        if not self._left:  # the driver has done it, but the worker never hears
            raise Cancelled
        return value


def mortal_labs(dataset, stores, lives):
    local, nowhere = dataset.local_datasets(), stores.with_name("nowhere")
    maker, records = (
        LabMaker(dataset.settings, list(local)),
        zip(stores_for(stores, local), local.values(), strict=True),
    )
    return [MortalLab(maker, number, own, lives, nowhere) for number, own in enumerate(records)]


def test_the_drivers_folder_gets_what_one_machines_does(smears, tmp_path, monkeypatch):
    words = (*TINY, "personal=head", "privacy.secure_sums=true", "train.min_steps=2", f"data.root={smears}")
    fedsmear.simulate(*words, out=tmp_path / "one")
    turns = count()

    def grid(dataset, stores):
        return EmbeddedGrid(mortal_labs(dataset, stores, lambda _: [1 + next(turns) % 23]))

    monkeypatch.setattr(simulation, "_grid", grid)
    fedsmear.simulate(*words, out=tmp_path / "many")
    assert files_in(tmp_path / "many/model") == files_in(tmp_path / "one/model")
    for lab in ("lab 1", "lab 2", "lab 3"):
        one, many = (Store(tmp_path / run / "labs" / lab) for run in ("one", "many"))
        assert files_in(*many.personal.iterdir()) == files_in(*one.personal.iterdir())
        kinds = [{entry["kind"] for entry in store.releases.verified()} for store in (one, many)]
        assert kinds[0] == kinds[1] and not many.errors.exists()
    assert not (tmp_path / "many/nowhere").exists()


@pytest.mark.parametrize("masked", [False, True])
def test_no_loss_of_a_worker_brings_fresh_noise_or_loses_a_charge(smears, tmp_path, masked):
    words = ("privacy.epsilon=8", f"privacy.secure_sums={masked}")
    with opened_study(smears, tmp_path, *words) as (initial, dataset, _):
        plan, labs = initial.plan, mortal_labs(dataset, tmp_path / "labs", lambda _: count(1))
        (census,) = PRIVATE_CENSUS.releases(plan)
        with federation_of(labs, tmp_path) as federation:
            first, again = (federation.aggregate(census())["sums"] for _ in range(2))
    assert (first == again).all()
    assert Ledger(tmp_path / "labs/ledger.sqlite").patients_of(plan.study) == set(dataset.images.owners)
    sent = defaultdict(list)
    for lab in plan.labs:
        for entry in Store(tmp_path / "labs" / lab).releases.verified():
            sent[lab] += [entry["sha256"]] * ("draw" in entry)
    assert all(len(own) > 2 for own in sent.values())  # some were logged, and then lost with the worker
    assert masked or all(len(set(own)) == 1 for own in sent.values())


def test_a_labs_traceback_reaches_the_drivers_errors_log(smears, tmp_path, monkeypatch):
    def broken(*_):
        raise ZeroDivisionError("planted")

    monkeypatch.setattr("fedsmear.client.gate.admit", broken)
    with opened_study(smears, tmp_path) as (_, dataset, _), pytest.raises(fedsmear.UserError, match="planted"):
        with federation_of(mortal_labs(dataset, tmp_path / "labs", lambda _: ()), tmp_path):
            pass
    assert "in broken" in "".join(log.read_text() for log in tmp_path.glob("labs/*/errors.log"))
