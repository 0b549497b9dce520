"""How much a lab holds."""

import numpy as np

from fedsmear.client.lab import Work
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.plan import SPLITS
from fedsmear.protocol.requests import Census


def census(work: Work, request: Census, attached: Arrays) -> Arrays:
    splits = [work.splits[name] for name in SPLITS]
    return {
        "images": np.array([np.bincount(split.labels, minlength=len(work.plan.classes)) for split in splits]),
        "patients": np.array([work.count_patients(name) for name in SPLITS]),
        "labs_without_ids": np.array(int(not work.has_patient_ids)),
    }
