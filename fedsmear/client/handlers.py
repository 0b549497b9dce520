"""What a lab computes for each request. Only the gate calls a handler, and only it turns a result into a reply."""

from collections.abc import Callable
from typing import Any

from fedsmear.arrays import Arrays
from fedsmear.client.context import LabContext
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.request import Request
from fedsmear.registry import Defined, Registry

# A noised request's handler gives no answer, only a query for `private_sum`.
Handler = Callable[[LabContext, Any, Arrays], Any]
HANDLERS = Registry[type[Request] | tuple[type[Request], str], Handler]("fedsmear.tasks", "lab")


def handles(request: type[Request], task: str | None = None) -> Callable[[Defined], Defined]:
    """A decorator that makes a function the lab's half of `request`. For one that tasks share, name the `task`."""
    return HANDLERS.adding((request, task) if task else request)


def handler_for(request: Request, plan: Plan) -> Handler:
    """The function that answers `request` in this plan's task."""
    return HANDLERS.get((type(request), plan.settings.task)) or HANDLERS[type(request)]
