"""How many different answers a coordinator can get of each release, by asking again and by asking for more."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from hashlib import sha256
from typing import Any

from fedsmear.audit.releases.faults import Fault
from fedsmear.audit.releases.probes import Probes
from fedsmear.audit.releases.rehearsal import Question, Script
from fedsmear.audit.releases.replay import Replay, joined
from fedsmear.privacy.accounting import Release


def count_draws(script: Script, planned: Mapping[str, Release]) -> tuple[dict[str, int], list[Fault]]:
    """The number of different answers got of each release, and the faults that these show."""
    seen, faults = defaultdict[str, set[bytes]](set), []

    def is_new(lab: Replay, question: Question) -> bool:
        arrays = lab.attempt(question)[1]
        if not (arrays and question.release):
            return False
        before = len(seen[question.release])
        seen[question.release].add(sha256(b"".join(arrays[name].tobytes() for name in sorted(arrays))).digest())
        return len(seen[question.release]) > before

    def ask_again(lab: Replay, question: Question, when: str) -> None:
        if is_new(lab, question):
            faults.append(Fault(str(question.release), "replay", f"gets fresh noise when it is asked again {when}"))

    with joined(script, Probes(script.plan).holding([])) as lab:
        for question in script.questions:
            is_new(lab, question)
            if question.release and question in script.abridged:
                for when, variant in _variants(question):
                    ask_again(lab, variant, when)
                for other in _unasked(question, script.by_release[question.release]):
                    is_new(lab, other)
        for when, prepare in {
            "later in the study": [],
            "after the lab restarts": [lab.restart],
            "after the study is closed and joined again": [lab.close, lab.try_to_join],
        }.items():
            for step in prepare:
                step()
            for question in script.abridged:
                ask_again(lab, question, when)
    counts = {release: len(answers) for release, answers in seen.items()}
    replayed = {fault.release for fault in faults}
    return counts, faults + [
        Fault(release, "count", f"gives {count} different answers, where the plan pays for {planned[release].count}")
        for release, count in counts.items()
        if count > planned[release].count and release not in replayed
    ]


def _with(question: Question, **fields: Any) -> Question:
    request = question.ask.request.model_copy(update=fields)
    return replace(question, ask=question.ask.model_copy(update={"request": request}))


def _variants(question: Question) -> Iterator[tuple[str, Question]]:
    """The same draw in other guises."""
    ask, attached = question.ask, question.attached
    yield "at once", question
    halved = {name: array / 2 for name, array in attached.items() if array.dtype.kind == "f"}
    yield "with other weights", replace(question, attached={**attached, **halved})
    for name, value in ask.request:
        if isinstance(value, tuple) and value and all(isinstance(each, float) for each in value):
            yield f"with other {name}", _with(question, **{name: tuple(each / 2 for each in value)})
    for cohort in ((ask.cohort or ())[:-1], None):
        yield "for other labs", replace(question, ask=ask.model_copy(update={"cohort": cohort}))


def _unasked(question: Question, asked: list[Question]) -> Iterator[Question]:
    """With each whole number of the request, such as its round, moved to nearby values that were never asked for."""
    for name, value in question.ask.request:
        if type(value) is int:
            used = {getattr(each.ask.request, name, None) for each in asked}
            yield from (_with(question, **{name: other}) for other in {*range(value - 2, value + 3), 2 * value} - used)
