"""What the release log says of one reply."""

import hashlib
from typing import Any

from fedsmear.protocol.budget import releases
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.messages import Ask, Letter, Reply
from fedsmear.protocol.noised import Noised
from fedsmear.protocol.plan import Plan


def entry_for(letter: Letter | None, reply: Reply, answer: Arrays, plan: Plan | None) -> dict[str, Any]:
    parts: list[Any] = [
        reply.model_dump_json().encode(),
        *(answer[name].reshape(-1).view("u1").data for name in sorted(answer)),
    ]
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    entry: dict[str, Any] = {
        "study": letter.study if letter else None,
        "kind": letter.request.kind if isinstance(letter, Ask) else letter.step if letter else "unread",
        "outcome": reply.outcome,
        "reason": reply.reason,
        "bytes": sum(len(part) for part in parts),
        "sha256": digest.hexdigest(),
        "data": bool(answer),
        "masked": bool(reply.envelopes),
        "epsilon": None,
    }
    if answer and plan and isinstance(letter, Ask) and isinstance(letter.request, Noised):
        request = letter.request
        entry |= plan.settings.privacy.model_dump(include={"epsilon", "delta", "unit"})
        release = releases(plan)[request.release]
        entry["draw"] = {"release": release.name, "number": request.number(plan), "splits": list(release.splits)}
        entry["draw"] |= {"noise": release.noise, "sample_rate": release.sample_rate}
    return entry
