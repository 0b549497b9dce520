"""The one place where an answer leaves a lab."""

import traceback
from collections.abc import Callable
from typing import Any

from flwr.app import RecordDict

from fedsmear.client.lab import Lab, Work
from fedsmear.client.tasks import census, score, train
from fedsmear.protocol import requests
from fedsmear.protocol.fixed_point import Arrays, UnfitAnswer, encode
from fedsmear.protocol.messages import LETTER, Ask, Close, Join, Reply, pack, unpack

TASKS: dict[type[requests.Request], Callable[[Work, Any, Arrays], Arrays]] = {
    requests.Census: census.census,
    requests.Train: train.train,
    requests.Validate: train.validate,
    requests.Predict: score.predict,
    requests.ValidationRows: score.validation_rows,
    requests.TemperatureLosses: score.temperature_losses,
    requests.BlendCounts: score.blend_counts,
    requests.TestTally: score.tally_test,
}


class Refusal(Exception):
    """The text is sent to the coordinator, so it must not depend on the lab's data."""


class Gate:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._work: Work | None = None

    def handle(self, content: RecordDict) -> RecordDict:
        name = self._lab.name
        try:
            text, attached = unpack(content)
            match LETTER.validate_json(text):
                case Join() as join:
                    self._join(join)
                case Ask() as ask:
                    return self._answer(ask, attached)
                case Close() as close:
                    self._lab.store.study(close.study).drop()
            return pack(Reply(lab=name))
        except (Refusal, UnfitAnswer) as refusal:
            return pack(Reply(lab=name, outcome="refused", reason=str(refusal)))
        except Exception:
            # An exception's text can hold a file name or a patient id, so it stays here.
            with (self._lab.store.folder / "errors.log").open("a", errors="backslashreplace") as log:
                traceback.print_exc(file=log)
            return pack(Reply(lab=name, outcome="failed", reason="it met an error, which is in its errors.log"))

    def _join(self, join: Join) -> None:
        store = self._lab.store.study(join.plan.study)
        if store.plan() not in (None, join.plan):
            raise Refusal("it already joined this study with another plan")
        store.keep_plan(join.plan)
        self._work_on(join.plan.study)

    def _work_on(self, study: str) -> Work:
        if self._work is None or self._work.plan.study != study:
            plan = self._lab.store.study(study).plan()
            if plan is None:
                raise Refusal("it has not joined this study")
            self._work = Work(self._lab, plan, self._lab.load_splits(plan))
        return self._work

    def _answer(self, ask: Ask, attached: Arrays) -> RecordDict:
        work, request = self._work_on(ask.study), ask.request
        if ask.cohort is None and not self._lab.policy.answers_alone:
            return pack(Reply(lab=self._lab.name, outcome="withheld"))
        if ask.cohort is not None and not request.summable:
            raise Refusal("this answer is not a sum")
        values = TASKS[type(request)](work, request, attached)
        return pack(Reply(lab=self._lab.name), encode(values, request.layout(work.plan), len(ask.cohort or [1])))
