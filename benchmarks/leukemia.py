"""The leukaemia preset on five labs with label skew. Two seeds."""

from statistics import mean

from common import Targets, arguments, simulate


def main() -> None:
    given, runs = arguments(__doc__), []
    for seed in range(2):
        words = ("preset=leukemia", f"data.root={given.data}", "labs=5", "partition=label", f"seed={seed}")
        results, cost = simulate(given.out / f"leukemia-{seed}", *words)
        fused = results["test"]["overall"]["models"]["fused"]
        runs.append({"accuracy": 100 * fused["accuracy"]["value"], "macro F1": 100 * fused["macro"]["f1"]} | cost)
        print(f"seed {seed}:", ", ".join(f"{name} {value:.2f}" for name, value in runs[-1].items()), flush=True)
    targets = Targets()
    targets.at_least("accuracy at the default seed, %", runs[0]["accuracy"], 99)
    targets.at_least("mean accuracy, %", mean(run["accuracy"] for run in runs), 99)
    targets.at_most("slowest run, minutes", max(run["minutes"] for run in runs), 12)
    targets.exit()


if __name__ == "__main__":
    main()
