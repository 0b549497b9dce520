import runpy
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from fedsmear.client.handlers import handles
from fedsmear.errors import Refusal
from fedsmear.protocol.fixed_point import Field
from fedsmear.protocol.messages import Ask, Join, Packet, Reply
from fedsmear.protocol.request import REQUESTS, Broadcast, Request
from fedsmear.protocol.task import Stage, add_stage
from fedsmear.tasks.classification.requests import Census, Validate
from fedsmear.tasks.detection.requests import FieldCensus
from tests.helpers import put
from tests.hospitals import Hospitals

EXAMPLE = Path(__file__).parents[1] / "examples/brightness.py"


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return Hospitals(tmp_path_factory.mktemp("three"))


def test_a_statistic_in_one_module_is_approved_answered_logged_and_reported(tmp_path, open_registries):
    runpy.run_path(EXAMPLE)
    labs = Hospitals(tmp_path)
    initial = labs.initial("train.rounds=1")
    with labs.federation(initial) as (_, grid, run):
        results = labs.carry_on(grid, run)
    (page,) = labs.home("A").approvals.folder.glob("*.html")
    assert "<th>The summed brightness of the training images, and their number</th>" in page.read_text()
    (entry,) = [each for each in labs.home("A").store().releases.verified() if each["kind"] == "brightness_sums"]
    assert entry["data"] and entry["masked"]
    training = [labs.gate(name).lab.load(initial.plan).splits["train"] for name in labs.names]
    pooled = np.concatenate([images.pixels(np.arange(len(images))) for images in training])
    assert results["brightness"]["mean"] == pytest.approx(pooled.mean())


def test_a_request_must_say_what_it_discloses():
    with pytest.raises(TypeError, match="must say what it discloses"):

        class Silent(Request):
            kind: Literal["silent"] = "silent"


def test_nothing_is_registered_once_a_study_could_have_begun():
    assert "census" in REQUESTS
    with pytest.raises(RuntimeError, match="after its registry was first used"):
        runpy.run_path(EXAMPLE)


def test_a_request_that_no_stage_of_the_plan_lists_is_refused(three, open_registries):
    class Unlisted(Request):
        kind: Literal["unlisted"] = "unlisted"
        discloses = "a number that no page shows"

        def layout(self, plan):
            return {"images": Field(())}

    handles(Unlisted)(lambda context, *_: {"images": np.array(len(context.splits["train"]))})
    plain, frozen = three.joined(), three.joined("heads=[naive_bayes]", "heads.frozen=true")
    assert plain.sum(Census())["images"].sum() == 300
    for study, request in ((plain, Unlisted()), (plain, FieldCensus()), (frozen, Validate(member=0, round=1))):
        with pytest.raises(Refusal, match="not in the plan"):
            study.sum(request, study.weights if isinstance(request, Validate) else None)


def test_a_broadcast_cannot_carry_an_answer_out(three, open_registries):
    class Chatty(Broadcast):
        kind: Literal["chatty"] = "chatty"

        def layout(self, plan):
            return {"images": Field(())}

    handles(Chatty)(lambda context, *_: {"images": np.array(len(context.splits["train"]))})
    add_stage(Stage("chat", dict, broadcasts=(Chatty,)), lambda plan: True)
    study = three.joined()
    reply, answer = put(study.gates["A"], Ask(study=study.plan.study, request=Chatty(), cohort=None))
    assert reply.outcome == "refused" and not answer


@pytest.mark.parametrize("request_json", ["null", "[]", '{"kind": "none"}', '{"kind": []}', '{"kind": "train"}'])
def test_what_is_no_request_is_refused(three, request_json):
    text = f'{{"step": "ask", "study": "{"0" * 16}", "cohort": null, "request": {request_json}}}'
    assert "not a request" in Reply.model_validate_json(three.gate("A").handle(Packet(text, {})).text).reason


def test_a_lab_runs_the_coordinators_rules_too(three):
    plan = three.initial().plan
    robust = plan.settings.strategy.model_copy(update={"name": "median"})
    plan = plan.model_copy(update={"settings": plan.settings.model_copy(update={"strategy": robust})})
    assert "median needs each lab's own update" in put(three.gate("A"), Join(plan=plan))[0].reason
