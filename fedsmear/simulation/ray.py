"""Simulated labs on Ray. Their gates run on the workers, and their images and stores stay with the driver.

Each method of a store is called on the driver's own `Store`, and has finished there before the lab goes on. So the
run's folder gets the same writes in the same order as on one machine, and a lost worker is a lab that was restarted.
"""

import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

import numpy as np

from fedsmear.client.gate import Gate
from fedsmear.client.lab import LocalDataset
from fedsmear.client.store import Provenance, Store
from fedsmear.configs.recipes import RecipeChoice
from fedsmear.data.cache import PixelCache
from fedsmear.errors import UserError
from fedsmear.files import write_atomically
from fedsmear.models.manifest import MANIFEST
from fedsmear.privacy.secure_aggregation import SecAggRound
from fedsmear.protocol.plan import Plan
from fedsmear.simulation.dataset import FederatedDataset
from fedsmear.simulation.labs import LabMaker, store_of, stores_for
from fedsmear.transport.ray import RayGrid
from fedsmear.transport.ray_worker import AtDriver

SETTLED = ("plan", "choice", "is_joined")  # read for each message, and changed only by joining and closing


def ray_grid(dataset: FederatedDataset, stores: Path) -> RayGrid:
    """The grid of the data set's labs, which keep their records in `stores`."""
    local = dataset.local_datasets()
    labs = list(zip(stores_for(stores, local), local.values(), strict=True))
    return RayGrid(
        {name: sum(map(len, held.splits.values())) for name, held in local.items()},
        partial(gate_on_worker, LabMaker(dataset.settings, list(local)), stores),
        lambda number: Records(*labs[number]),
        dataset.settings.ray,
    )


def gate_on_worker(maker: LabMaker, stores: Path, number: int, at_driver: AtDriver) -> Gate:
    """A lab's gate, which needs no file of its machine's."""
    store = RemoteStore(at_driver, store_of(stores, maker.names[number]))
    return maker.gate(number, cast(Store, store), at_driver(Records.dataset))


class SentPixels(PixelCache):
    """Some rows of a cache. They travel through Ray's object store, from which a worker reads without copying."""

    def __init__(self, cache: PixelCache, rows: np.ndarray) -> None:
        self._images = {row: cache.band(row) for row in rows.tolist()}

    def read(self, rows: np.ndarray) -> np.ndarray:
        return np.stack([self._images[row] for row in rows])

    def size(self, row: int) -> tuple[int, int]:
        height, width, _ = self._images[row].shape
        return width, height

    def band(self, row: int, top: int = 0, bottom: int | None = None) -> np.ndarray:
        return self._images[row][top:bottom]


class Records:
    """The driver's end: one lab's images and store, for one message."""

    def __init__(self, store: Store, held: LocalDataset) -> None:
        self._store, self._held = store, held
        self._begun: SecAggRound | None = None

    def dataset(self) -> LocalDataset:
        """The lab's own images, with their pixels."""
        splits = {name: replace(own, cache=SentPixels(own.cache, own.rows)) for name, own in self._held.splits.items()}
        return replace(self._held, splits=splits)

    def call(self, method: str, *arguments: Any, **named: Any) -> Any:
        """Calls a method of the store or of one of its databases, such as `ledger.reserve`."""
        return attrgetter(method)(self._store)(*arguments, **named)

    def call_study(
        self, study: str, provenance: Provenance, method: str, *arguments: Any, **named: Any
    ) -> tuple[Any, set[str]]:
        """Calls a method of a study's working state. It also returns the stamps of all that has been read."""
        return getattr(self._store.study(study, provenance), method)(*arguments, **named), provenance.read

    def begin(self, secagg_round: SecAggRound) -> None:
        """Records a round of masks. If this very message began it on a worker that was lost, no masked answer left."""
        if secagg_round != self._begun:
            self._store.secagg_rounds.begin(secagg_round)
            self._begun = secagg_round

    def unmask(self, study: str, round_id: str, commit: bool) -> SecAggRound:
        """A round that may be opened. Only with `commit` does it then count as opened."""
        with suppress(_RolledBack), self._store.secagg_rounds.unmasking(study, round_id) as secagg_round:
            if not commit:
                raise _RolledBack
        return secagg_round

    def keep_personal(self, study: str, files: Mapping[Path, bytes]) -> None:
        """Writes a personal model's files, and last its manifest."""
        for name in sorted(files, key=lambda name: name == Path(MANIFEST)):
            write_atomically(self._store.personal / study / name, files[name])


class _RolledBack(Exception):
    """Leaves a transaction without committing it."""


class _Remote:
    """Stands on a worker for an object of the driver's. Any method that is not defined here is called there."""

    def __init__(self, at_driver: AtDriver, prefix: str = "") -> None:
        self._at_driver, self._prefix = at_driver, prefix

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any, **named: Any) -> Any:
        return self._at_driver(partial(Records.call, **named), self._prefix + method, *arguments)


class RemoteStore(_Remote):
    """A worker's stand-in for a lab's `Store`, whose `folder` is on the driver's machine."""

    def __init__(self, at_driver: AtDriver, folder: Path) -> None:
        super().__init__(at_driver)
        self.ledger, self.answers, self.releases = (
            _Remote(at_driver, f"{name}.") for name in ("ledger", "answers", "releases")
        )
        self.secagg_rounds, self.errors = _RemoteRounds(at_driver, "secagg_rounds."), folder / "errors.log"
        self._settled = defaultdict[str, dict[str, Any]](dict)  # for each study
        # Nobody decides anything at a simulated lab, and the gate asks twice a message.
        self.releases.last_decision = cache(self.releases.last_decision)  # type: ignore[attr-defined]

    def note_error(self, error: BaseException) -> None:
        """Sends the error as text, since a traceback cannot travel."""
        text = str(error) if isinstance(error, UserError) else "".join(traceback.format_exception(error)).rstrip()
        self._call("note_error", UserError(text))

    def keep_personal(self, study: str, save: Callable[[Path], None]) -> None:
        """Saves the model in a temporary folder, and sends its files."""
        with tempfile.TemporaryDirectory() as name:
            save(folder := Path(name))
            files = {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        self._at_driver(Records.keep_personal, study, files)

    def study(self, study: str, provenance: Provenance | None = None) -> "_RemoteStudy":
        """The stand-in for a `StudyStore`."""
        return _RemoteStudy(self._at_driver, study, provenance or Provenance(), self._settled[study])


class _RemoteRounds(_Remote):
    def begin(self, secagg_round: SecAggRound) -> None:
        self._at_driver(Records.begin, secagg_round)

    @contextmanager
    def unmasking(self, study: str, round_id: str) -> Iterator[SecAggRound]:
        """No transaction stays open for a worker. The second call checks the round again, before any seed leaves."""
        yield self._at_driver(Records.unmask, study, round_id, False)
        self._at_driver(Records.unmask, study, round_id, True)


class _RemoteStudy(_Remote):
    def __init__(self, at_driver: AtDriver, study: str, provenance: Provenance, settled: dict[str, Any]) -> None:
        super().__init__(at_driver)
        self._study, self._provenance, self._settled = study, provenance, settled

    def _call(self, method: str, *arguments: Any, **named: Any) -> Any:
        if method in self._settled:
            return self._settled[method]
        call = partial(Records.call_study, **named)
        value, read = self._at_driver(call, self._study, self._provenance, method, *arguments)
        self._provenance.read |= read
        if method in SETTLED:
            self._settled[method] = value
        return deepcopy(value) if isinstance(value, dict | np.ndarray) else value  # Ray's arrays are read-only

    def keep_plan(self, plan: Plan, choice: RecipeChoice | None = None) -> None:
        self._call("keep_plan", plan, choice)
        self._settled.clear()
        self._settled["plan"] = plan

    def drop(self) -> None:
        self._call("drop")
        self._settled.clear()

    def state_before(self, name: str, round_number: int, usable: Callable[[str], bool]) -> Any:
        fit = set(filter(usable, self.state_origins(name)))  # `usable` itself cannot travel
        return self._call("state_before", name, round_number, fit.__contains__)
