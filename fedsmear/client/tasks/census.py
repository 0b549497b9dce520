"""How much a lab holds."""

import numpy as np

from fedsmear.client.lab import LabContext
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.plan import SPLITS
from fedsmear.protocol.requests import Census


def census(context: LabContext, request: Census, attached: Arrays) -> Arrays:
    splits = [context.splits[name] for name in SPLITS]
    return {
        "images": np.array([np.bincount(split.labels, minlength=len(context.plan.classes)) for split in splits]),
        "patients": np.array([context.count_patients(name) for name in SPLITS]),
        "labs_without_ids": np.array(int(not context.has_patient_ids)),
    }
