"""What the release log says of each reply."""

import hashlib
from typing import Any

from fedsmear.arrays import Arrays
from fedsmear.protocol.budget import releases
from fedsmear.protocol.messages import Ask, Instruction, Reply
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.request import Noised


def entry_for(instruction: Instruction | None, reply: Reply, answer: Arrays, plan: Plan | None) -> dict[str, Any]:
    """The log's facts about one reply: its kind, size, digest and privacy cost, but not its content."""
    arrays = (answer[name].reshape(-1).view("u1").data for name in sorted(answer))
    parts: list[Any] = [reply.model_dump_json().encode(), *arrays]
    step = instruction.step if instruction else "unread"
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    entry: dict[str, Any] = {
        "study": instruction.study if instruction else None,
        "kind": instruction.request.kind if isinstance(instruction, Ask) else step,
        "outcome": reply.outcome,
        "reason": reply.reason,
        "bytes": sum(len(part) for part in parts),
        "sha256": digest.hexdigest(),
        "data": bool(answer),
        "masked": bool(reply.envelopes),
        "epsilon": None,
    }
    if answer and plan and isinstance(instruction, Ask) and isinstance(instruction.request, Noised):
        request = instruction.request
        entry |= plan.settings.privacy.model_dump(include={"epsilon", "delta", "unit"})
        release = releases(plan)[request.release]
        entry["draw"] = {"release": release.name, "number": request.number(plan), "splits": list(release.splits)}
        entry["draw"] |= {"noise": release.noise_multiplier, "sample_rate": release.sample_rate}
        if release.shared_among:  # then `noise` is only this lab's part
            entry["draw"]["shared_among"] = release.shared_among
    return entry
