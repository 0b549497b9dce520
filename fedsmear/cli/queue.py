"""`fedsmear coordinator cost`, `submit`, `studies`, `cancel` and `resume`."""

from argparse import Namespace

from fedsmear.configs.description import LABELS
from fedsmear.errors import UserError, brief
from fedsmear.files import write_json
from fedsmear.report.wording import size
from fedsmear.server.deploy import studies as operations
from fedsmear.server.deploy.progress import Progress
from fedsmear.server.deploy.proposal import Proposal
from fedsmear.server.deploy.proposal import submit as add_to_queue
from fedsmear.server.deploy.register import Register, Study
from fedsmear.transport.superlink.home import CoordinatorHome

LATEST_EVENTS = 10


def _register(arguments: Namespace) -> Register:
    return Register(CoordinatorHome.open(arguments.home))


def cost(arguments: Namespace) -> None:
    """Prints what a study would cost each lab."""
    home = CoordinatorHome.open(arguments.home)
    if arguments.json and arguments.json.exists():
        raise UserError(f"{arguments.json} already exists. Name a new file.")
    from fedsmear.server.deploy.costing import propose

    proposal = propose(home, *arguments.overrides)
    if arguments.json:
        write_json(arguments.json, proposal.model_dump(mode="json"))
    _show_cost(proposal)


def _show_cost(proposal: Proposal) -> None:
    print(proposal.privacy, f"Each of {', '.join(proposal.settings['labs'])} would release, at most:", sep="\n")
    for meaning, times in proposal.releases:
        print(f"  {times:>6,} x {meaning}")
    sent, received, memory = map(size, vars(proposal.expense).values())
    print(f"A lab would send up to about {sent}, receive {received}, and need about {memory} of memory.")
    for remark in proposal.remarks:
        print(remark)


def submit(arguments: Namespace) -> None:
    """Checks a study, and puts it in the queue."""
    register = _register(arguments)
    from fedsmear.server.deploy.costing import propose

    proposed = propose(register.home, *arguments.overrides)
    study = add_to_queue(register, proposed)
    print(proposed.privacy)
    _say_queued(register, study)


def _say_queued(register: Register, study: Study) -> None:
    print(f"Study {study.id} is {study.state}. Follow it with `fedsmear coordinator studies {study.id}`.")
    _warn_if_stopped(register)


def _warn_if_stopped(register: Register) -> None:
    if not register.home.service.is_running():
        print("The coordinator is not running, so the queue waits. Use `fedsmear coordinator start`.")


def studies(arguments: Namespace) -> None:
    """Lists every study, or shows one."""
    register = _register(arguments)
    if arguments.id:
        _show(register, operations.find(register, arguments.id))
        return
    every, damaged = register.studies(), register.damaged()
    if not every and not damaged:
        print("There is no study yet. Queue one with `fedsmear coordinator submit`.")
    for study in every:
        progress = Progress.of(register, study.id)
        about = ": ".join(filter(None, [brief(study.title, 60), operations.doing(study, progress)]))
        state = operations.state_of(study, progress)
        print(f"{study.id:>4}  {study.submitted.astimezone():%Y-%m-%d %H:%M}  {state:<10} {about}")
    for number, fault in damaged.items():
        print(f"{number:>4}  {'':16}  {'damaged':<10} {fault}")
    if any(study.is_open for study in every):
        _warn_if_stopped(register)


def _show(register: Register, study: Study) -> None:
    progress = Progress.of(register, study.id)
    state, doing = operations.state_of(study, progress), operations.doing(study, progress)
    print(f"Study {study.id} is {doing if doing.startswith(state) else ': '.join(filter(None, [state, doing]))}.")
    lines = [study.reason, *(f"{LABELS[key]}: {study.settings[key]}" for key in LABELS if study.settings.get(key))]
    lines.append(progress.study and f"Labs know it as {progress.study}.")
    for name in progress.labs or study.labs:
        lab = progress.labs.get(name)
        lines.append(f"  {name}: {lab.state if lab else 'not asked yet'}{f' ({lab.why})' if lab and lab.why else ''}")
    for figure, curves in progress.curves.items():
        latest = ", ".join(f"{model} {points[-1][1]:.3g}" for model, points in curves.items())
        lines.append(f"Latest {figure.replace('_', ' ')}: {latest}")
    lines += [f"{at.astimezone():%Y-%m-%d %H:%M}  {event}" for at, event in progress.events[-LATEST_EVENTS:]]
    print(*filter(None, lines), sep="\n")
    if study.has_run and study.state == "finished":
        from fedsmear.cli.study import show_results
        from fedsmear.report.publish import read_results

        show_results(read_results(study.run), study.run)
    elif study.has_run:
        print(f"Folder: {study.run}")


def cancel(arguments: Namespace) -> None:
    """Calls a study off."""
    register = _register(arguments)
    study = operations.cancel(register, operations.find(register, arguments.id).id)
    print(f"Study {study.id} is cancelled. What it has spent of patients' budgets stays spent.")


def queue_again(arguments: Namespace) -> None:
    """Queues a study again, or a new one without the labs that declined."""
    register = _register(arguments)
    old = operations.find(register, arguments.id)
    if arguments.without_declined:
        study = operations.queue_without_declined(register, old.id)
        print(f"This is a new study, from the beginning. It needs the approval of {', '.join(study.labs)}.")
    else:
        study = operations.queue_again(register, old.id)
    _say_queued(register, study)
