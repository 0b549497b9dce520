"""Planning a study, to find what it would cost the labs. No lab is asked."""

from fedsmear.protocol.budget import cost_of_folds, releases
from fedsmear.protocol.expense import expense
from fedsmear.protocol.forecast import declared_forecast
from fedsmear.protocol.guarantee import guarantee
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.task import planned_releases
from fedsmear.server.deploy.proposal import Proposal
from fedsmear.server.deploy.run import composed, labs_for, opening, stored_settings
from fedsmear.server.folds import wants_all_folds
from fedsmear.transport.superlink.home import CoordinatorHome

NO_BOUND = (
    "This study has no differential privacy. No image leaves a lab, but nothing bounds what the model may reveal "
    "about a patient, and the patients whom it uses can be in no later private study."
)


def propose(home: CoordinatorHome, *words: str) -> Proposal:
    """Plans a study from `key=value` words, which finds whatever is wrong with them. It asks no lab."""
    settings, positive, bundle = composed(home, *words)
    folds = settings.folds if wants_all_folds(settings) else None
    plan = opening(home, settings.model_copy(update={"fold": 1}) if folds else settings, positive, bundle).plan
    epsilon, remarks = plan.settings.privacy.epsilon, [each.risk for each in planned_releases(plan) if each.risk]
    if folds:
        remarks.append(f"Each of its {folds} folds is a study that labs approve. Releases and traffic are for one.")
    if folds and plan.private:
        remarks.append(f"Together the folds cost epsilon {(epsilon := cost_of_folds(plan).epsilon):g}.")
    if plan.private and (forecast := declared_forecast(plan)):
        remarks.append(forecast)
    return Proposal(
        settings=stored_settings(settings, labs_for(home, settings)),
        positive=positive,
        out=settings.out,
        epsilon=epsilon,
        privacy=guarantee(plan)["statement"] if plan.private else NO_BOUND,
        releases=_releases(plan),
        expense=expense(plan),
        remarks=list(dict.fromkeys(remarks)),
    )


def _releases(plan: Plan) -> list[tuple[str, int]]:
    if plan.private:
        return [(own.meaning, own.count) for own in releases(plan).values()]
    return [(request.meaning(plan), times) for request, times in planned_releases(plan).items()]
