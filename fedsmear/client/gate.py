"""The one place where an answer leaves a lab: policy, budget, handler, fixed point, mask, release log."""

import json
import math
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import lru_cache

from fedsmear.arrays import Arrays
from fedsmear.client.admission import admit
from fedsmear.client.context import LabContext
from fedsmear.client.handlers import Handler, handler_for
from fedsmear.client.lab import Lab
from fedsmear.client.log_entries import entry_for
from fedsmear.configs.recipes import RecipeChoice
from fedsmear.errors import NotYet, Refusal, UserError
from fedsmear.faults import DiskFull, as_fault
from fedsmear.privacy.mechanism import private_sum
from fedsmear.privacy.secure_aggregation import SecAggRound, threshold_for
from fedsmear.privacy.selftest import FailedSelfTest
from fedsmear.protocol.budget import releases, trust
from fedsmear.protocol.fixed_point import UnfitAnswer, check_range, encode
from fedsmear.protocol.messages import (
    INSTRUCTION,
    Ask,
    Close,
    Instruction,
    Join,
    Packet,
    Remind,
    Reply,
    Shelve,
    UnknownRequest,
    Unmask,
    pack,
)
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.request import Broadcast, Noised, Request
from fedsmear.protocol.training import GradientRequest
from fedsmear.stopping import Cancelled
from fedsmear.user_code import CodeError
from fedsmear.version import __version__

MOST_UNFIT = 2  # in a study. Each such refusal comes from this lab alone, and many would measure its counts
FAILED = Reply(outcome="failed", reason="it met an error, which is in its errors.log")
STOPPED = {"declined": "a person there declined the study", "left": "a person there stopped its part in the study"}
_parsed = lru_cache(1)(INSTRUCTION.validate_json)  # most name every lab, and simulated labs all get the same


class Gate:
    """All that stands between a lab's data and the wire. It handles one message at a time."""

    def __init__(self, lab: Lab, handlers: Mapping[type[Request], Handler] | None = None) -> None:
        """Other `handlers` are for a simulation's poisoned lab, and for an audit's made-up gradients."""
        self.lab, self.name, self.max_message_mb = lab, lab.name, lab.policy.max_message_mb
        self._handlers = handlers or {}
        self._context: LabContext | None = None

    @property
    def in_a_study(self) -> bool:
        """Whether it holds the images of a study that has not been closed."""
        return self._context is not None

    def handle(self, packet: Packet) -> Packet:
        """The reply to an instruction, which is in the release log by then. It never raises."""
        instruction = None
        try:
            instruction = _read(packet.text)
            reply, answer = self._reply_to(instruction, packet.arrays)
        except Exception as error:
            reply, answer = self._notice_of(error), {}
        return self._release(instruction, reply, answer)

    def turn_down(self, refusal: Refusal) -> Packet:
        """The reply to a message that never got as far as the gate."""
        return self._release(None, self._notice_of(refusal), {})

    def _notice_of(self, error: Exception) -> Reply:
        """An exception's text can hold a file name or a patient id, so it stays here. Only a Refusal's leaves."""
        cause = error.__cause__ if isinstance(error, Refusal) else error
        if cause:
            self.lab.store.note_error(cause)
        if isinstance(error, Refusal):
            return Reply(outcome="waiting" if isinstance(error, NotYet) else "refused", reason=str(error))
        if fault := as_fault(error):
            return Reply(outcome="failed", reason="its disk may be full") if isinstance(fault, DiskFull) else FAILED
        if isinstance(error, CodeError):
            return Reply(outcome="failed", reason="a plugin's code failed, as its errors.log says")
        if isinstance(error, UserError):
            return Reply(
                outcome="refused", reason="its data needs mending (files or class names), as its errors.log says"
            )
        return FAILED

    def _release(self, instruction: Instruction | None, reply: Reply, answer: Arrays) -> Packet:
        """What is not in the log does not leave."""
        try:
            receipt = self.lab.store.releases.add(
                entry_for(instruction, reply, answer, self._context.plan if self._context else None)
            )
        except OSError as error:
            return pack(self._unlogged(error))
        return pack(reply.model_copy(update={"receipt": receipt}), answer)

    def _unlogged(self, error: OSError) -> Reply:
        return Reply(outcome="failed", reason="it cannot write its release log; its disk may be full")

    def _reply_to(self, instruction: Instruction, attached: Arrays) -> tuple[Reply, Arrays]:
        match instruction:
            case Join() | Ask():
                if stop := self._stopped(instruction.study):
                    return stop, {}
                made = (
                    (self._join(instruction), {})
                    if isinstance(instruction, Join)
                    else self._answer(instruction, attached)
                )
                # A round can take an hour, and a person may have stopped the study meanwhile.
                return (stop, {}) if (stop := self._stopped(instruction.study)) else made
            # Even after a stop. The answer has left, and peers that have opened this sum can never make another.
            case Unmask():
                return self._open(instruction), {}
            case Shelve():
                if self.lab.approver:
                    self.lab.approver.shelve(instruction.study)
                return Reply(), {}
            case Remind():
                if stop := self._stopped(instruction.study):
                    return stop, {}
                if self.lab.approver:
                    self.lab.approver.remind(instruction.study)
                return Reply(), {}
            case Close():
                self._close(instruction.study)
                return Reply(), {}

    def _stopped(self, study: str) -> Reply | None:
        """The refusal for a study that a person has declined or left, whatever the policy and the plan now say."""
        decision = self.lab.store.releases.last_decision(study)
        if decision is None or decision.verdict == "approved":
            return None
        if self.lab.approver:
            self.lab.approver.shelve(study)
        if self._context and self._context.plan.study == study:
            self._context = None
        if decision.verdict == "left":  # the coordinator closes a study only at the labs that are present
            self.lab.store.study(study).drop()
        said = f", and said: {decision.reason}" * decision.shares_reason
        return Reply(outcome="refused", decision=decision.verdict, reason=STOPPED[decision.verdict] + said)

    def _close(self, study: str) -> None:
        store = self.lab.store.study(study)
        if (plan := store.plan()) and self.lab.approver:
            self.lab.approver.retire(plan)
        store.drop()
        self._context = None

    def _join(self, join: Join) -> Reply:
        """Joining costs nothing, so one lab's refusal does not spend the others' budgets."""
        plan, store, policy = join.plan, self.lab.store.study(join.study), self.lab.policy
        choice = store.choice() or join.choice
        if store.plan() not in (None, plan) or join.choice not in (None, choice):
            raise Refusal("it already joined this study with another plan")
        if any(self.lab.masker.roster.get(lab, b"").hex() != key for lab, key in join.mask_keys.items()):
            raise Refusal("its roster differs from the coordinator's; it must join the current federation file")
        self._admit(plan, choice)
        store.keep_plan(plan, choice)
        lacks = tuple(member for member, part in plan.following(choice).parts.items() if not store.has(part.file))
        return Reply(min_cohort=policy.min_cohort, answers_alone=policy.answers_alone, lacks=lacks)

    def _admit(self, plan: Plan, choice: RecipeChoice | None) -> LabContext:
        context = self._context
        if context is None or (context.approved, context.choice) != (plan, choice):
            self._context = context = None  # frees the earlier study's pixels first
            self._context = context = admit(self.lab, plan, choice)
        return context

    def _answer(self, ask: Ask, attached: Arrays) -> tuple[Reply, Arrays]:
        lab, request = self.lab, ask.request
        store = lab.store.study(ask.study)
        if (approved := store.plan()) is None:
            raise Refusal("it has not joined this study")
        if not store.is_joined():  # only an invitation names the coordinator's version, and this refusal brings one
            raise Refusal(f"it has changed to fedsmear {__version__} since it joined this study")
        plan = (context := self._admit(approved, store.choice())).plan
        broadcast, most = isinstance(request, Broadcast), context.most_answers(request)
        if not most:
            raise Refusal("this question is not in the plan")
        request.check(plan, attached)
        layout = {} if broadcast else request.layout(plan)
        handler = self._handlers.get(type(request)) or handler_for(request, plan)
        alone = ask.cohort is None or request.singles_out()
        shared = plan.settings.privacy.shared
        if not broadcast and alone and (shared or not (request.may_stand_alone and lab.policy.answers_alone)):
            return Reply(outcome="withheld"), {}
        cohort = self._cohort(ask, plan)
        view = context.answering(request, attached, cohort)
        if broadcast:
            lab.store.answers.count(plan.study, request.kind, view.provenance.asked, 1, most)
        else:
            context.reserve()

        labs = 1 if ask.cohort is None else view.headroom(request)
        if isinstance(request, Noised):
            answer, content = self._draw_once(view, request, attached, handler)
            check_range(answer, layout, labs)
        else:
            with nullcontext() if broadcast else self._counted(view, request, alone, most):
                answer = encode(handler(view, request, attached), layout, labs)
            content = view.provenance.digest()
        if not (cohort and ask.attempt):
            return Reply(), answer
        # A part of shared noise is opened for one cohort only, whatever the request that draws it is called.
        question = _draw_of(request, plan) if shared and isinstance(request, Noised) else request.question()
        attempt = SecAggRound(ask.study, question, cohort, ask.attempt, content, ask.sequence)
        lab.store.secagg_rounds.begin(attempt)
        threshold = 1 if shared else threshold_for(len(cohort), lab.policy.min_cohort)
        envelopes = lab.masker.mask(answer, attempt, threshold, keep_seed=shared)
        return Reply(envelopes={peer: sealed.hex() for peer, sealed in envelopes.items()}, threshold=threshold), answer

    def _cohort(self, ask: Ask, plan: Plan) -> tuple[str, ...]:
        """The labs of a secure sum, or none. The plan that the policy accepted decides on masks, never the request."""
        lab = self.lab
        if ask.cohort is None:
            return ()
        if not ask.request.summable:
            raise Refusal("this answer is not a sum")
        if not plan.secure_sums:
            return ()
        if ask.attempt is None:
            raise Refusal("it never answers a sum unmasked")
        cohort = tuple(sorted(set(ask.cohort)))
        if lab.name not in cohort or not set(cohort) <= lab.masker.roster.keys() & set(plan.labs):
            raise Refusal("the cohort does not match its roster")
        if len(cohort) < lab.policy.min_cohort:
            raise Refusal(f"its policy requires at least {lab.policy.min_cohort} labs in a sum")
        if len(cohort) < (fewest := trust(plan).labs):
            raise Refusal(f"the plan's shared noise needs at least {fewest} labs in a sum")
        return cohort

    @contextmanager
    def _counted(self, context: LabContext, request: Request, alone: bool, most: int) -> Iterator[None]:
        """Holds an exact answer to its row of the approval page. A failure may depend on the data, so it counts too."""
        answers, study, wary = self.lab.store.answers, context.plan.study, self.lab.policy.blur
        if wary and answers.times(study, "unfit") >= MOST_UNFIT:
            raise Refusal("its answers were not finite, or too large, too often in this study")
        try:
            yield
        except UnfitAnswer:
            if wary:
                answers.count(study, "unfit", context.provenance.digest(), 1, MOST_UNFIT)
            raise
        finally:
            # Kept rows that are gone will be made again, and a lab that is stopped tells nothing.
            if not isinstance(sys.exception(), FileNotFoundError | KeyboardInterrupt | Cancelled):
                release, content = request.kind + " alone" * alone, context.provenance.digest()
                answers.count(study, release, content, request.times(), most)

    def _open(self, opening: Unmask) -> Reply:
        envelopes = {peer: bytes.fromhex(sealed) for peer, sealed in opening.envelopes.items()}
        plan = self.lab.store.study(opening.study).plan()
        with self.lab.store.secagg_rounds.unmasking(opening.study, opening.attempt) as attempt:
            seeds = self.lab.masker.open(envelopes, attempt)
        if plan and plan.settings.privacy.shared:  # the envelopes only showed that all were told the same
            seeds = {self.name: self.lab.masker.kept_seed(attempt)}
        return Reply(seeds={peer: seed.hex() for peer, seed in seeds.items()})

    def _draw_once(
        self, context: LabContext, request: Noised, attached: Arrays, handler: Handler
    ) -> tuple[Arrays, str]:
        """The noised answer, and the provenance of the request that it was drawn for.

        A draw is on disk and in the ledger before it leaves, so a replay can never get fresh noise.
        """
        plan, ledger = context.plan, self.lab.store.ledger
        release, number = releases(plan)[request.release], request.number(plan)
        if number >= release.count:
            raise Refusal("this question is not in the plan")
        draw = f"{self.lab.name}/{_draw_of(request, plan)}"
        kept_as = ledger.drawn(plan.study, draw)
        if kept_as is None:
            name, shape = f"draws/{release.name}/{number}-{secrets.token_hex(8)}", request.shape(plan)
            try:
                sums = private_sum(handler(context, request, attached), release, math.prod(shape)).reshape(shape)
                answer = encode({"sums": sums}, request.layout(plan), cohort=1)
            except (FileNotFoundError, FailedSelfTest):  # neither has seen an image
                raise
            except Exception:  # the failure will be told, so it must not be had twice
                ledger.drawn(plan.study, draw, name)
                raise
            context.store.keep(name, answer)
            kept_as = ledger.drawn(plan.study, draw, name)
            if isinstance(request, GradientRequest):
                context.store.forget_draws(release.name, before=number - 1)
        if not context.store.has(str(kept_as)):
            raise Refusal("it has already answered this question, and no longer holds the answer")
        if not (origin := context.store.origin(str(kept_as))):  # kept without a stamp, so see what it would read
            handler(context, request, attached)
        return context.store.load(str(kept_as)), origin or context.provenance.digest()


def _draw_of(request: Noised, plan: Plan) -> str:
    return f"{request.release}/{request.number(plan)}"


def _read(text: str) -> Instruction:
    try:
        # Before the rest, whose shape another version may have changed.
        if json.loads(text).get("version", __version__) != __version__:
            raise Refusal(
                f"it runs fedsmear {__version__}, which is not the coordinator's version. Upgrade the older one"
            )
        return _parsed(text)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnknownRequest from error
