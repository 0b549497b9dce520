"""Exact accuracy of the private preset against epsilon, for both units. Five stain labs, three seeds."""

from statistics import mean

from common import Targets, arguments, simulate

TARGETS = {("patient", 8): 92.0, ("image", 1): 94.5}


def main() -> None:
    given, targets, minutes = arguments(__doc__), Targets(), []
    for unit in ("patient", "image"):
        for epsilon in (1, 3, 8):
            accuracies = []
            for seed in range(3):
                results, cost = simulate(
                    given.out / f"{unit}-{epsilon}-{seed}",
                    *("preset=private", f"data.root={given.data}", "labs=5", "partition=stain", f"seed={seed}"),
                    *(f"privacy.unit={unit}", f"privacy.epsilon={epsilon}"),
                )
                accuracies.append(100 * results["exact"]["overall"]["models"]["fused"]["accuracy"]["value"])
                minutes.append(cost["minutes"])
            by_seed = ", ".join(f"{accuracy:.2f}" for accuracy in accuracies)
            print(f"{unit}, epsilon {epsilon}: {mean(accuracies):.2f}% ({by_seed})", flush=True)
            if (unit, epsilon) in TARGETS:
                targets.at_least(
                    f"accuracy by {unit} at epsilon {epsilon}, %", mean(accuracies), TARGETS[unit, epsilon]
                )
    targets.at_most("slowest run, minutes", max(minutes), 12)
    targets.exit()


if __name__ == "__main__":
    main()
