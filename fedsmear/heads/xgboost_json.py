"""Boosted trees in XGBoost's own JSON format, which `xgboost.Booster` loads."""

from typing import Any

import numpy as np
from scipy.special import expit, logit

from fedsmear.heads.forest import LEAF, Forest, boosted_classes

NO_PARENT = 2**31 - 1


def to_xgboost(forest: Forest, width: int) -> dict[str, Any]:
    classes = len(forest.base)
    outputs, trees = boosted_classes(classes), len(forest.roots)
    binary = classes == 2
    base = [expit(np.float64(forest.base[1] - forest.base[0]))] if binary else forest.base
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
            "base_score": f"[{','.join(repr(float(score)) for score in base)}]",
            "boost_from_average": "0",
            "num_class": "0" if binary else str(classes),
            "num_feature": str(width),
            "num_target": "1",
        },
        "objective": objective,
    }
    return {"version": [3, 1, 0], "learner": learner}


def _tree(forest: Forest, tree: int, output: int, width: int) -> dict[str, Any]:
    nodes, parents, left = [forest.roots[tree]], [NO_PARENT], []
    for place, node in enumerate(nodes):  # breadth first: the list grows as it is walked
        left.append(LEAF if forest.left[node] == LEAF else len(nodes))
        if forest.left[node] != LEAF:
            nodes += [forest.left[node], forest.left[node] + 1]
            parents += [place, place]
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
        "split_conditions": np.where(forest.left[nodes] == LEAF, values, forest.threshold[nodes]).tolist(),
        "base_weights": values.tolist(),
        "loss_changes": forest.gain[nodes].tolist(),
        "sum_hessian": forest.cover[nodes].tolist(),
        **{name: [0] * len(nodes) for name in ("default_left", "split_type")},
        **{name: [] for name in ("categories", "categories_nodes", "categories_segments", "categories_sizes")},
    }


def from_xgboost(saved: dict[str, Any]) -> Forest:
    """Reads what `to_xgboost` wrote."""
    base = [float(score) for score in saved["learner"]["learner_model_param"]["base_score"].strip("[]").split(",")]
    forest = Forest.empty(np.array([0, logit(base[0])] if len(base) == 1 else base))
    outputs = boosted_classes(len(forest.base))
    for number, tree in enumerate(saved["learner"]["gradient_booster"]["model"]["trees"]):
        root, left = len(forest.left), np.array(tree["left_children"])
        forest = forest.with_leaves(1, as_roots=True).with_leaves(len(left) - 1)
        forest.left[root:] = np.where(left == LEAF, LEAF, left + root)
        forest.feature[root:], forest.threshold[root:] = tree["split_indices"], tree["split_conditions"]
        forest.gain[root:], forest.cover[root:] = tree["loss_changes"], tree["sum_hessian"]
        forest.value[root:, outputs[number % len(outputs)]] = tree["split_conditions"] * (left == LEAF)
    return forest
