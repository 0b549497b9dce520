"""A classifier's opinion of a lab's labels, made so that a wrong label which it has learnt still shows."""

import warnings
from collections.abc import Iterable

import numpy as np
import torch

from fedsmear.client.results import REVIEWERS
from fedsmear.models.bundle import Bundle
from fedsmear.models.members import Head, Shared

FOLDS, FEWEST_IMAGES, MOST_FITTED = 5, 50, 10_000
INVERSE_PENALTY = 0.03  # strong, so that a head cannot learn single labels


@REVIEWERS.adding(Bundle.task)
def opinions(
    bundle: Bundle, batches: Iterable[np.ndarray], labels: np.ndarray, patients: np.ndarray, trained: np.ndarray
) -> np.ndarray:
    """Probabilities (images, classes), from the model and from heads that are fitted to other patients' images.

    The two count equally, but where the model `trained` on an image only the heads count.
    """
    heaviest = bundle.model.members[int(np.argmax(bundle.model.weights))]
    backbone = heaviest.backbone if isinstance(heaviest, Head) else heaviest
    answers, features = [], []
    for pixels in batches:
        answers.append(bundle.predict(pixels, shared := Shared()))
        features.append(torch.stack(backbone.features(pixels, shared)).mean(0).cpu().numpy())
    own = np.concatenate(answers)
    heads = _cross_validated(np.concatenate(features), labels, patients, own)
    return np.where(trained[:, None], heads, (own + heads) / 2)


def _cross_validated(features: np.ndarray, labels: np.ndarray, patients: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Each image's probabilities from a linear head. The model's `own` stand where other patients teach too little."""
    # Every lab loads this module, and scikit-learn takes a second.
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GroupKFold
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    found, rng = own.copy(), np.random.default_rng(0)
    if len(labels) < FEWEST_IMAGES or (folds := min(FOLDS, len(np.unique(patients)))) < 2:
        return found
    for rest, held in GroupKFold(folds).split(features, groups=patients):
        rest = rng.permutation(rest)[:MOST_FITTED]
        if len(classes := np.unique(labels[rest])) < 2 or not len(held := held[np.isin(labels[held], classes)]):
            continue
        head = make_pipeline(StandardScaler(), LogisticRegression(C=INVERSE_PENALTY, class_weight="balanced"))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # only the order matters
            head.fit(features[rest], labels[rest])
        # Classes that these patients lack keep the model's share.
        places = np.ix_(held, classes)
        found[places] = head.predict_proba(features[held]) * own[places].sum(axis=1, keepdims=True)
    return found
