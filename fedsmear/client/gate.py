"""The one place where an answer leaves a lab: policy, budget, task, fixed point, mask."""

import math
import secrets
import traceback

from flwr.app import RecordDict

from fedsmear.client.lab import Lab, Work
from fedsmear.client.tasks import NOISED_TASKS, TASKS
from fedsmear.errors import Refusal
from fedsmear.privacy.mechanism import private_sum
from fedsmear.privacy.secure_sum import Attempt
from fedsmear.protocol.budget import releases
from fedsmear.protocol.fixed_point import Arrays, UnfitAnswer, check_range, encode
from fedsmear.protocol.messages import LETTER, Ask, Close, Join, Open, Reply, pack, unpack
from fedsmear.protocol.noised import Noised
from fedsmear.protocol.plan import Plan


class Gate:
    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self._work: Work | None = None
        self._reserved = False

    def handle(self, content: RecordDict) -> RecordDict:
        try:
            return pack(*self._reply_to(content))
        except Refusal as refusal:
            return pack(Reply(outcome="refused", reason=str(refusal)))
        except Exception:
            # An exception's text can hold a file name or a patient id, so it stays here.
            with (self.lab.store.folder / "errors.log").open("a", errors="backslashreplace") as log:
                traceback.print_exc(file=log)
            return pack(Reply(outcome="failed", reason="it met an error, which is in its errors.log"))

    def _reply_to(self, content: RecordDict) -> tuple[Reply, Arrays]:
        text, attached = unpack(content)
        match LETTER.validate_json(text):
            case Join(plan=plan):
                self._join(plan)
            case Ask() as ask:
                return self._answer(ask, attached)
            case Open() as opening:
                return self._open(opening), {}
            case Close(study=study):
                self.lab.store.study(study).drop()
                self._work = None
        return Reply(), {}

    def _join(self, plan: Plan) -> None:
        """Joining costs nothing, so one lab's refusal does not spend the others' budgets."""
        store = self.lab.store.study(plan.study)
        if store.plan() not in (None, plan):
            raise Refusal("it already joined this study with another plan")
        self._take_up(plan)
        store.keep_plan(plan)

    def _take_up(self, plan: Plan) -> Work:
        if self._work is None or self._work.plan != plan:
            self._work, self._reserved = None, False
            self._work = self.lab.take_up(plan)
        return self._work

    def _answer(self, ask: Ask, attached: Arrays) -> tuple[Reply, Arrays]:
        lab, request = self.lab, ask.request
        plan = lab.store.study(ask.study).plan()
        if plan is None:
            raise Refusal("it has not joined this study")
        work, layout = self._take_up(plan), request.layout(plan)
        if layout and plan.private != isinstance(request, Noised):
            raise Refusal("this question is not in the plan")
        if layout and ask.cohort is None and not lab.policy.answers_alone:
            return Reply(outcome="withheld"), {}
        attempt = self._admit(ask, plan)
        if not self._reserved:
            lab.store.ledger.reserve(work.charge, work.patients, lab.policy.cap)
            self._reserved = True

        cohort = len(ask.cohort) if ask.cohort else 1
        if isinstance(request, Noised):
            answer = self._draw_once(work, request, attached)
            check_range(answer, layout, cohort)
        else:
            answer = encode(TASKS[type(request)](work, request, attached), layout, cohort)
        envelopes = lab.masker.mask(answer, attempt) if attempt else {}
        return Reply(envelopes={peer: sealed.hex() for peer, sealed in envelopes.items()}), answer

    def _admit(self, ask: Ask, plan: Plan) -> Attempt | None:
        """Checks the cohort of a sum. The plan that the policy accepted decides about masks, never the request."""
        lab = self.lab
        if ask.cohort is None:
            return None
        if not ask.request.summable:
            raise Refusal("this answer is not a sum")
        if not plan.secure_sums:
            return None
        if ask.attempt is None:
            raise Refusal("it never answers a sum unmasked")
        cohort = tuple(sorted(set(ask.cohort)))
        if lab.name not in cohort or not set(cohort) <= lab.masker.roster.keys() & set(plan.labs):
            raise Refusal("the cohort does not match its roster")
        if len(cohort) < lab.policy.min_cohort:
            raise Refusal(f"its policy requires at least {lab.policy.min_cohort} labs in a sum")
        attempt = Attempt(ask.study, ask.request.question(), cohort, ask.attempt)
        lab.store.attempts.begin(attempt)
        return attempt

    def _open(self, opening: Open) -> Reply:
        attempt = self.lab.store.attempts.open(opening.study, opening.attempt)
        envelopes = {peer: bytes.fromhex(sealed) for peer, sealed in opening.envelopes.items()}
        return Reply(seeds={peer: seed.hex() for peer, seed in self.lab.masker.open(envelopes, attempt).items()})

    def _draw_once(self, work: Work, request: Noised, attached: Arrays) -> Arrays:
        """A draw is on disk and in the ledger before it leaves, so a replay can never get fresh noise."""
        plan, ledger = work.plan, self.lab.store.ledger
        release, number = releases(plan).get(request.release), request.number(plan)
        if release is None or number >= release.count:
            raise Refusal("this question is not in the plan")
        kept_as = ledger.drawn(plan.study, release.name, number)
        if kept_as is None:
            shape, name = request.shape(plan), f"draws/{release.name}/{number}-{secrets.token_hex(8)}"
            sums = private_sum(NOISED_TASKS[type(request)](work, request, attached), release, math.prod(shape))
            try:
                work.store.keep(name, encode({"sums": sums.reshape(shape)}, request.layout(plan), cohort=1))
            except UnfitAnswer:  # saying so tells of the draw, so it counts too
                ledger.drawn(plan.study, release.name, number, name)
                raise
            kept_as = ledger.drawn(plan.study, release.name, number, name)
            if release.name == "finetune":
                work.store.forget_draws(release.name, before=number - 1)
        if not work.store.has(str(kept_as)):
            raise Refusal("it has already answered this question, and no longer holds the answer")
        return work.store.recall(str(kept_as))
