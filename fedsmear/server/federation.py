"""The coordinator's two verbs, over any Flower grid."""

import time
from collections.abc import Iterator

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid

from fedsmear.errors import UserError
from fedsmear.protocol.fixed_point import Arrays, Layout, UnfitAnswer, check_shapes, decode
from fedsmear.protocol.messages import MESSAGE_TYPE, Ask, Close, Join, Letter, Reply, pack, unpack
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.requests import AnyRequest

POLL_SECONDS = 0.001


class StudyFailed(UserError):
    """A lab could not, or would not, do its part."""


class Federation:
    def __init__(self, grid: Grid, plan: Plan) -> None:
        self.plan = plan
        self._grid = grid
        self._labs = {node: f"Node {node}" for node in sorted(grid.get_node_ids())}
        for node, reply, _ in self._exchange(Join(plan=plan)):
            self._labs[node] = reply.lab

    @property
    def labs(self) -> tuple[str, ...]:
        return tuple(self._labs.values())

    def ask_sum(self, request: AnyRequest, attached: Arrays | None = None) -> dict[str, np.ndarray]:
        """The sum of all labs' answers. Each is folded in as it arrives, and then forgotten."""
        layout = request.layout(self.plan)
        total = {name: np.zeros(field.shape, field.dtype) for name, field in layout.items()}
        for node, _, answer in self._exchange(Ask(study=self.plan.study, request=request, cohort=self.labs), attached):
            self._check(node, answer, layout)
            for name, part in answer.items():
                total[name] += part
        return decode(total, layout)

    def ask_each(self, request: AnyRequest, attached: Arrays | None = None) -> dict[str, Arrays | None]:
        """Each lab's own answer, or None where it was withheld."""
        layout = request.layout(self.plan)
        answers: dict[str, Arrays | None] = dict.fromkeys(self.labs)
        for node, reply, answer in self._exchange(Ask(study=self.plan.study, request=request, cohort=None), attached):
            if reply.outcome == "done":
                self._check(node, answer, layout)
                answers[self._labs[node]] = decode(answer, layout)
        return answers

    def close(self) -> None:
        list(self._exchange(Close(study=self.plan.study)))

    def _check(self, node: int, answer: Arrays, layout: Layout) -> None:
        try:
            check_shapes(answer, layout)
            if any(answer[name].dtype != field.dtype for name, field in layout.items()):
                raise UnfitAnswer("its answer is not in the agreed fixed point")
        except UnfitAnswer as error:
            raise StudyFailed(f"{self._labs[node]} stopped the study: {error}.") from error

    def _exchange(self, letter: Letter, attached: Arrays | None = None) -> Iterator[tuple[int, Reply, Arrays]]:
        content = pack(letter, attached)
        messages = [Message(content, node, MESSAGE_TYPE) for node in self._labs]
        waiting = dict(zip(self._grid.push_messages(messages), self._labs, strict=True))
        while waiting:
            for message in self._grid.pull_messages(list(waiting)):
                node = waiting.pop(message.metadata.reply_to_message_id)
                text, answer = unpack(message.content)
                reply = Reply.model_validate_json(text)
                if reply.outcome in ("refused", "failed"):
                    raise StudyFailed(f"{reply.lab} stopped the study: {reply.reason}.")
                yield node, reply, answer
            if waiting:
                time.sleep(POLL_SECONDS)
