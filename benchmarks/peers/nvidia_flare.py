"""NVIDIA FLARE's simulator, with its FedAvg recipe and Client API as in its hello-pt example. Each lab is a process."""

import json
import os
import sys
from pathlib import Path

import nvflare.client as flare
from sizes import LABS, ROUNDS
from workload import Cells, Net, accuracy, report, train


def run_lab() -> None:
    """Validates the model that it receives and trains it, or tests the last one."""
    flare.init()
    model, lab = Net(pretrained=False), int(flare.get_site_name().removeprefix("site-")) - 1
    while flare.is_running():
        model.load_state_dict(flare.receive().params)
        if flare.is_evaluate():
            flare.send(flare.FLModel(metrics={"accuracy": accuracy(model, Cells("test", lab))}))
            continue
        metrics = {"accuracy": accuracy(model, Cells("validation", lab))}
        train(model, cells := Cells("train", lab))
        weight = {"NUM_STEPS_CURRENT_ROUND": len(cells)}
        flare.send(flare.FLModel(params=model.state_dict(), metrics=metrics, meta=weight))


def run_job() -> None:
    from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
    from nvflare.recipe import SimEnv
    from nvflare.recipe.utils import add_final_global_evaluation

    os.environ["OMP_NUM_THREADS"] = "1"  # the labs' processes would otherwise fight over the cores
    recipe = FedAvgRecipe(
        model={"class_path": "workload.Net"},
        min_clients=LABS,
        num_rounds=ROUNDS,
        train_script=__file__,
        train_args="lab",
        key_metric="",  # else the best model would be tested too
    )
    add_final_global_evaluation(recipe)
    folder = recipe.execute(SimEnv(num_clients=LABS, workspace_root=str(Path.cwd()))).get_result()
    sites = json.loads(next(Path(folder).rglob("cross_val_results.json")).read_text())
    sizes = [len(Cells("test", lab)) for lab in range(LABS)]
    scores = [only["accuracy"] for (only,) in (sites[f"site-{lab + 1}"].values() for lab in range(LABS))]
    report(accuracy=sum(score * size for score, size in zip(scores, sizes, strict=True)) / sum(sizes))


if __name__ == "__main__":
    run_lab() if sys.argv[1:] == ["lab"] else run_job()
