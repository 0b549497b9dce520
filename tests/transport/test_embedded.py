import threading
from dataclasses import dataclass

from fedsmear.protocol.messages import Close, Reply, pack
from fedsmear.transport import embedded
from fedsmear.transport.channel import Channel


@dataclass
class Waiter:
    """A lab that answers only while the others of its turn are at work too."""

    name: str
    turn: threading.Barrier
    begun: list[str]

    def handle(self, packet):
        self.begun.append(self.name)
        self.turn.wait(timeout=30)
        return pack(Reply())


def test_five_labs_on_two_cores_take_a_turn_of_two_and_then_one_of_three(monkeypatch):
    monkeypatch.setattr(embedded, "usable_cores", lambda: 2)
    begun, turns = [], [threading.Barrier(2)] * 2 + [threading.Barrier(3)] * 3
    labs = [Waiter(name, turn, begun) for name, turn in zip("abcde", turns, strict=True)]
    with embedded.EmbeddedGrid(labs) as grid:
        replies = list(Channel(grid).exchange(dict.fromkeys("abcde", pack(Close(study="0" * 16))), 60))
    assert [reply.outcome for _, reply, _ in replies] == ["done"] * 5
    assert set(begun[:2]) == {"a", "b"}
