"""A fault in one release, and how sure the audit must be to report one."""

from dataclasses import dataclass

# For one family of tests on one release or pair of releases. A plan has a few hundred such families.
FALSE_ALARM = 1e-9


@dataclass(frozen=True)
class Fault:
    """Something wrong with one release."""

    release: str
    kind: str  # only the first of each kind is reported for a release
    words: str  # these follow the release's name in a sentence
