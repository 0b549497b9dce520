"""The queue, and each study."""

import re
from typing import Any

from starlette.responses import Response

from fedsmear.console.coordinator.curves import chart
from fedsmear.console.section import Section
from fedsmear.console.visit import NotFound, Visit, document
from fedsmear.errors import UserError
from fedsmear.report.publish import read_results
from fedsmear.report.task_report import REPORTS, report_for
from fedsmear.report.wording import meaning_of
from fedsmear.server.deploy import studies
from fedsmear.server.deploy.progress import Progress
from fedsmear.server.deploy.register import Register, Study
from fedsmear.server.deploy.status import status_of
from fedsmear.transport.superlink.home import CoordinatorHome

section = Section[CoordinatorHome]("Studies", "/studies")
section.on_start.append(lambda _: list(REPORTS.items()))  # loads each task's report, so that no page has to
SCORE = re.compile(r"  (\S.*?) {2,}(\S+)(?: +\((.*)\))?")  # a line of `wording.score_lines`


def _study(visit: Visit[CoordinatorHome]) -> Study:
    try:
        return studies.find(Register(visit.home), visit.text("id"))
    except UserError as error:
        raise NotFound(str(error)) from error


def _standing(visit: Visit[CoordinatorHome], study: Study) -> dict[str, Any]:
    progress = Progress.of(Register(visit.home), study.id)
    state, doing = studies.state_of(study, progress), studies.doing(study, progress)
    return {"study": study, "progress": progress, "state": state, "doing": doing}


@section.page()
def every_study(visit: Visit[CoordinatorHome]) -> Response:
    """The queue in its order, and the studies that have ended."""
    every = Register(visit.home).studies()
    queue = sorted((study for study in every if study.is_open), key=lambda study: study.state != "running")
    ended = [study for study in reversed(every) if not study.is_open]
    pager = visit.pager(len(ended))
    return visit.render(
        "coordinator/studies.html",
        queue=[_standing(visit, study) for study in queue],
        ended=[_standing(visit, study) for study in ended[pager.rows]],
        damaged=Register(visit.home).damaged(),
        pager=pager,
        status=status_of(visit.home),
    )


@section.page("/{id}")
def one_study(visit: Visit[CoordinatorHome]) -> Response:
    """A study's progress, and afterwards its results."""
    standing = _standing(visit, study := _study(visit))
    privacy = study.settings["privacy"]
    return visit.render(
        "coordinator/study.html",
        **standing,
        charts=[chart(figure, curves) for figure, curves in standing["progress"].curves.items()],
        outcome=_outcome(study) if study.state == "finished" and study.has_run else [],
        meaning=privacy["epsilon"] and meaning_of(privacy["epsilon"], privacy["delta"], privacy["unit"]),
        held_back_by=study.state == "queued" and study.held_back_by(Register(visit.home).studies()),
        models=studies.models_of(study),
        status=status_of(visit.home),
    )


def _outcome(study: Study) -> list[str | list[tuple[str, ...]]]:
    """What the terminal says of a finished study: sentences, and between them rows of title, score and interval."""
    try:
        results = read_results(study.run)
    except (UserError, OSError):
        return ["Its scores cannot be read: metrics.json is missing or damaged."]
    parts: list[Any] = []
    for line in report_for(results).terminal_lines(results, study.run):
        if score := SCORE.fullmatch(line):
            parts += [] if parts and isinstance(parts[-1], list) else [[]]
            parts[-1].append(score.groups(""))
        elif str(study.run) not in line:
            parts.append(line.strip())
    return parts


@section.page("/{id}/report")
def report(visit: Visit[CoordinatorHome]) -> Response:
    """A finished study's report."""
    study = _study(visit)
    if not (study.has_run and (file := study.run / "report.html").is_file()):
        raise NotFound(f"Study {study.id} has no report, or its folder was moved or deleted.")
    return document(file.read_bytes())


@section.action("/{id}/cancel", back=one_study)
def cancel(visit: Visit[CoordinatorHome]) -> Response:
    """Calls a study off. Resuming undoes that."""
    study = studies.cancel(Register(visit.home), _study(visit).id)
    return visit.done(f"/studies/{study.id}", "The study is cancelled, and its labs will be told.")


@section.action("/{id}/resume", back=one_study)
def resume(visit: Visit[CoordinatorHome]) -> Response:
    """Queues a study again."""
    study = studies.queue_again(Register(visit.home), _study(visit).id)
    return visit.done(f"/studies/{study.id}", "The study is in the queue again.")


@section.action("/{id}/without-declined", back=one_study)
def without_declined(visit: Visit[CoordinatorHome]) -> Response:
    """Queues a new study for the labs that are left."""
    study = studies.queue_without_declined(Register(visit.home), _study(visit).id)
    return visit.done(f"/studies/{study.id}", "This is a new study, which each of its labs must approve.")
