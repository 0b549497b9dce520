"""Boosted trees in XGBoost's own JSON format, which `xgboost.Booster` loads."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import logit

from fedsmear.heads.forest import LEAF, Forest, boosted_classes

NO_PARENT = 2**31 - 1
OLDEST_READER = [1, 7, 0]


def to_xgboost(forest: Forest, width: int) -> dict[str, Any]:
    """The forest as XGBoost saves it. The base goes into the leaves: before 3.1, it misreads a long `base_score`."""
    classes = len(forest.base)
    binary = classes == 2
    forest = _with_base_in_leaves(forest)
    outputs, trees = boosted_classes(classes), len(forest.roots)
    objective = (
        {"name": "binary:logistic", "reg_loss_param": {"scale_pos_weight": "1"}}
        if binary
        else {"name": "multi:softprob", "softmax_multiclass_param": {"num_class": str(classes)}}
    )
    model = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(trees)},
        "iteration_indptr": list(range(0, trees + 1, len(outputs))),
        "tree_info": [tree % len(outputs) for tree in range(trees)],
        "trees": [_tree(forest, tree, outputs[tree % len(outputs)], width) for tree in range(trees)],
    }
    learner = {
        "attributes": {},
        "feature_names": [],
        "feature_types": [],
        "gradient_booster": {"name": "gbtree", "model": model},
        "learner_model_param": {
            "base_score": "0.5" if binary else "0",
            "boost_from_average": "0",
            "num_class": "0" if binary else str(classes),
            "num_feature": str(width),
            "num_target": "1",
        },
        "objective": objective,
    }
    return {"version": OLDEST_READER, "learner": learner}


def _with_base_in_leaves(forest: Forest) -> Forest:
    """The same scores from a base of zero: each class's own is added throughout its first tree."""
    outputs = boosted_classes(len(forest.base))
    base = forest.base - (forest.base[0] if len(outputs) == 1 else 0)  # of two classes, only the second has trees
    forest = forest if len(forest.roots) else forest.with_leaves(len(outputs), as_roots=True)
    value = forest.value.copy()
    for output, root in zip(outputs, forest.roots, strict=False):
        value[_nodes(forest, root), output] += base[output]
    return replace(forest, base=np.zeros_like(forest.base), value=value)


def _nodes(forest: Forest, root: int) -> list[int]:
    """A tree's nodes, breadth first."""
    nodes = [root]
    for node in nodes:  # the list grows as it is walked
        if forest.left[node] != LEAF:
            nodes += [forest.left[node], forest.left[node] + 1]
    return nodes


def _tree(forest: Forest, tree: int, output: int, width: int) -> dict[str, Any]:
    nodes = _nodes(forest, forest.roots[tree])
    inner = forest.left[nodes] != LEAF
    left = np.where(inner, 2 * inner.cumsum() - 1, LEAF).tolist()
    parents = [NO_PARENT, *np.flatnonzero(inner).repeat(2).tolist()]
    values = forest.value[nodes, output]
    return {
        "id": tree,
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(width),
            "num_nodes": str(len(nodes)),
            "size_leaf_vector": "1",
        },
        "parents": parents,
        "left_children": left,
        "right_children": [LEAF if child == LEAF else child + 1 for child in left],
        "split_indices": forest.feature[nodes].tolist(),
        "split_conditions": np.where(inner, forest.threshold[nodes], values).tolist(),
        "base_weights": values.tolist(),
        "loss_changes": forest.gain[nodes].tolist(),
        "sum_hessian": forest.cover[nodes].tolist(),
        **{name: [0] * len(nodes) for name in ("default_left", "split_type")},
        **{name: [] for name in ("categories", "categories_nodes", "categories_segments", "categories_sizes")},
    }


def from_xgboost(saved: dict[str, Any]) -> Forest:
    """Reads what `to_xgboost` wrote. In bundles of format 2, `base_score` is a list that holds the base."""
    facts = saved["learner"]["learner_model_param"]
    base, classes = [float(score) for score in facts["base_score"].strip("[]").split(",")], int(facts["num_class"])
    forest = Forest.empty(np.broadcast_to(base, classes) if classes else np.array([0, logit(base[0])]))
    outputs = boosted_classes(len(forest.base))
    for number, tree in enumerate(saved["learner"]["gradient_booster"]["model"]["trees"]):
        root, left = len(forest.left), np.array(tree["left_children"])
        forest = forest.with_leaves(1, as_roots=True).with_leaves(len(left) - 1)
        forest.left[root:] = np.where(left == LEAF, LEAF, left + root)
        forest.feature[root:], forest.threshold[root:] = tree["split_indices"], tree["split_conditions"]
        forest.gain[root:], forest.cover[root:] = tree["loss_changes"], tree["sum_hessian"]
        forest.value[root:, outputs[number % len(outputs)]] = tree["split_conditions"] * (left == LEAF)
    return forest
