"""The `malaria` preset on five stain labs, against the same recipe on pooled data. Three seeds."""

from statistics import mean

from common import Targets, arguments, simulate

SETUPS = {"federated": ("labs=5", "partition=stain"), "pooled": ("labs=1", "strategy=fedavg")}


def main() -> None:
    given, runs = arguments(__doc__), {setup: [] for setup in SETUPS}
    for setup, overrides in SETUPS.items():
        for seed in range(3):
            results, cost = simulate(
                given.out / f"{setup}-{seed}", "preset=malaria", f"data.root={given.data}", f"seed={seed}", *overrides
            )
            fused = results["test"]["overall"]["models"]["fused"]
            run = {"accuracy": 100 * fused["accuracy"]["value"], "roc_auc": fused["roc_auc"]["value"]} | cost
            runs[setup].append(run)
            print(setup, f"seed {seed}:", ", ".join(f"{name} {value:.4f}" for name, value in run.items()), flush=True)

    targets, federated = Targets(), runs["federated"]
    accuracy = mean(run["accuracy"] for run in federated)
    targets.at_least("accuracy, %", accuracy, 96.0)
    targets.at_least("ROC-AUC", mean(run["roc_auc"] for run in federated), 0.99)
    targets.at_most("points behind pooled", mean(run["accuracy"] for run in runs["pooled"]) - accuracy, 0.5)
    targets.at_most("slowest run, minutes", max(run["minutes"] for run in federated), 12)
    targets.at_most("peak memory, GB", max(run["gb"] for run in federated), 4)
    targets.exit()


if __name__ == "__main__":
    main()
