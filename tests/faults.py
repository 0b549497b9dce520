from contextlib import contextmanager

from fedsmear.protocol.messages import INSTRUCTION, Reply
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.client_manager import FaultTolerance
from fedsmear.server.federation import Federation
from fedsmear.transport.channel import Channel
from fedsmear.transport.codec import from_records
from fedsmear.transport.embedded import EmbeddedGrid


class FlakyGrid(EmbeddedGrid):
    """Answers at once. `faults` maps (lab, step) to "dies" (never hears it) or "late" (answers past any deadline)."""

    def __init__(self, gates, faults=None):
        super().__init__(gates)
        self.faults = faults or {}
        self.carried = []  # (lab, letter, reply, arrays), late replies included
        self.contents = []
        self._ready = {}

    def push_messages(self, messages):
        keys = []
        for message in messages:
            keys.append(str(next(self._ids)))
            message.metadata.__dict__["_message_id"] = keys[-1]
            lab = next(name for name, node in self.nodes.items() if node == message.metadata.dst_node_id)
            instruction = INSTRUCTION.validate_json(from_records(message.content)[0])
            fault = self.faults.get((lab, instruction.step))
            if fault != "dies":
                reply = self._deliver(message)
                text, arrays = from_records(reply.content)
                self.carried.append((lab, instruction, Reply.model_validate_json(text), arrays))
                self.contents.append(from_records(message.content))
                if fault != "late":
                    self._ready[keys[-1]] = reply
        return keys

    def pull_messages(self, message_ids):
        return [self._ready.pop(key) for key in message_ids if key in self._ready]


@contextmanager
def flaky_federation(gates, folder, faults, patience=0.5, retry=60):
    with FlakyGrid(gates, faults) as grid:
        tolerance = FaultTolerance(quorum=3, deadline=0.2, patience=patience, retry=retry)
        yield Federation(Channel(grid), Checkpoint(folder), tolerance), grid
