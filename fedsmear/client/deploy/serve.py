"""`fedsmear lab start`: connect to the coordinator, answer through the gate, and reconnect whenever that fails."""

import time
from contextlib import suppress
from datetime import datetime
from functools import partial

from fedsmear.client.deploy.approver import PageApprover
from fedsmear.client.deploy.dataset import load_dataset, preview_dataset, study_records, tie_images_to_patients
from fedsmear.client.deploy.home import LabHome
from fedsmear.client.deploy.idle import IdleWork
from fedsmear.client.deploy.studies import pace
from fedsmear.client.gate import Gate
from fedsmear.client.lab import Lab
from fedsmear.errors import UserError
from fedsmear.machine import reuse_freed_memory
from fedsmear.models.compute import choose_device
from fedsmear.privacy.secure_aggregation import Masker
from fedsmear.progress import say
from fedsmear.transport.supernode import LinkError, SuperNode, explain

RECONNECT_SECONDS = 2


def lab_of(home: LabHome) -> Lab:
    """The lab that a home's policy, keys and federation now describe."""
    settings, keys, federation, store = home.settings(), home.keys(), home.federation(), home.store()
    preview = partial(preview_dataset, settings.data, store, keys.secret)
    check_classes = partial(study_records, settings.data)
    roster = {name: bytes.fromhex(key) for name, key in federation.roster.items()}
    return Lab(
        policy=settings.policy,
        store=store,
        masker=Masker(home.card().name, keys.mask, roster),
        load=partial(load_dataset, settings.data, store, keys.secret),
        secret=keys.secret,
        device=choose_device(settings.device),
        approver=PageApprover(
            home.approvals.folder,
            settings.name,
            settings.policy,
            federation.address,
            preview,
            check_classes,
            partial(pace, home),
        ),
        results=home.folder / "results",
    )


class _Server:
    def __init__(self, home: LabHome) -> None:
        self._home, self._state = home, ""
        self._stamp, self._gate = home.stamp(), Gate(lab_of(home))
        self._idle = IdleWork(home)

    def _current_gate(self) -> Gate:
        """The gate now in force, so that a withdrawal or a stricter policy holds from the very next message."""
        if (stamp := self._home.stamp()) != self._stamp:
            self._idle.stop()
            self._gate, self._stamp = Gate(lab_of(self._home)), stamp
        return self._gate

    def _gate_for_a_message(self) -> Gate:
        self._idle.stop()
        return self._current_gate()

    def _between_messages(self) -> None:
        """Also while no study runs, so that a purge frees the pixels then too."""
        self._idle.go_on(self._current_gate().in_a_study)

    def _tell(self, state: str) -> None:
        if state != self._state:
            self._state = state
            say(state)
            with suppress(OSError):  # a full disk must not stop the lab
                self._home.report_status(state=state, since=f"{datetime.now():%Y-%m-%d %H:%M:%S}")

    def _stay_connected(self) -> None:
        """Returns when the federation or the lab's keys have changed."""
        federation, card = self._home.federation(), self._home.card()
        with SuperNode(federation, self._home.keys().node) as node:
            self._tell(f"Connected to {federation.address}.")
            while (federation, card) == (self._home.federation(), self._home.card()):
                node.serve_one(self._gate_for_a_message)
                self._between_messages()

    def run(self) -> None:
        try:
            self._keep_connecting()
        finally:
            self._idle.stop()

    def _keep_connecting(self) -> None:
        while True:
            try:
                self._stay_connected()
            except LinkError as error:
                self._tell(f"Not connected: {explain(error)}.")
            except Exception as error:  # a policy in mid-edit, a full disk or a garbled message must not end the lab
                self._tell(f"Not connected: {error}")
            with suppress(Exception):  # a coordinator may well shut down after its study
                self._between_messages()
            time.sleep(RECONNECT_SECONDS)


def serve(home: LabHome) -> None:
    """Runs the lab until it is stopped."""
    reuse_freed_memory()
    with home.service.running():
        with suppress(UserError):  # a study will say what needs mending
            tie_images_to_patients(home.settings().data, home.store())
        _Server(home).run()
