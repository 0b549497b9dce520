"""Keeping labs informed of studies that have no process: those that stand aside, and those that are cancelled."""

import math
import time
from collections.abc import Collection

from fedsmear.protocol.messages import Instruction, Remind, Reply, Shelve, pack
from fedsmear.server.deploy.progress import Progress, Tracker
from fedsmear.server.deploy.register import Register, Study, now
from fedsmear.transport.channel import Channel
from fedsmear.transport.superlink.control import SuperLinkGrid
from fedsmear.transport.superlink.control_socket import link_status

AGAIN_SECONDS = 15
REPLY_SECONDS = 600  # a lab first finishes the running study's question


class Messenger:
    """Reaches each lab in a study's `to_reach`, beside whichever study is running."""

    def __init__(self, register: Register) -> None:
        self._register, self._tried = register, dict[tuple[int, str], float]()

    def work(self) -> None:
        """Sends what is due."""
        for study in self._register.studies():
            due = time.monotonic() - self._tried.get((study.id, study.state), -math.inf) >= AGAIN_SECONDS
            if due and (study.to_reach or study.state == "waiting") and not self._register.is_held(study.id):
                self._tried[study.id, study.state] = time.monotonic()
                (self._remind if study.state == "waiting" else self._call_off)(study)

    def _remind(self, study: Study) -> None:
        """Queues a study again once every lab has approved. It ends if one declines, or if patience runs out."""
        register = self._register
        replies = self.send(Remind(study=Progress.of(register, study.id).study), study.to_reach)
        with register.changing():
            if register.get(study.id) != study:
                return
            tracker = Tracker(register, study.id)
            for lab, reply in replies.items():
                if reply.decision:
                    tracker.lab(lab, reply.decision, reply.reason)
                elif reply.outcome == "done" and tracker.progress.labs[lab].state == "waiting":
                    tracker.lab(lab, "approved")
            settled = {lab for lab, reply in replies.items() if reply.outcome == "done"}
            awaited = tuple(lab for lab in study.to_reach if lab not in settled)
            if declines := [f"{lab}: {reply.reason}" for lab, reply in replies.items() if reply.decision]:
                register.keep(study, state="declined", reason="\n".join(declines), to_reach=study.labs)
            elif not awaited or any(reply.outcome == "refused" for reply in replies.values()):  # its turn says why
                register.keep(study, state="queued", to_reach=())
            elif (now() - (study.waiting_since or now())).total_seconds() > study.settings["patience"]:
                reason = f"It waited in vain for {', '.join(awaited)}. Resume it to ask again."
                register.keep(study, state="failed", reason=reason, to_reach=awaited)
            elif settled:
                register.keep(study, to_reach=awaited)

    def _call_off(self, study: Study) -> None:
        """Takes a study off its labs' lists. A lab that is away hears when it is back."""
        untold: tuple[str, ...] = ()
        if asked := Progress.of(self._register, study.id).study:
            replies = self.send(Shelve(study=asked), study.to_reach)
            untold = tuple(lab for lab in study.to_reach if lab not in replies)
        if untold != study.to_reach:
            self._register.change(study.id, (study.state,), to_reach=untold)

    def send(self, notice: Instruction, labs: Collection[str]) -> dict[str, Reply]:
        """The replies of the labs that could be reached. One that has been revoked counts as refusing."""
        known = link_status(self._register.home)["labs"]
        if not (there := [lab for lab in labs if lab not in known or known[lab]["connected"]]):
            return {}
        with SuperLinkGrid(self._register.home, notices=True) as grid:
            replies = Channel(grid).exchange(dict.fromkeys(there, pack(notice)), REPLY_SECONDS)
            return {lab: reply for lab, reply, _ in replies if reply.outcome != "failed"}
