"""pfl-research's simulator, as in its CIFAR-10 benchmark. torchrun starts it, with one process to a core."""

from dataclasses import replace
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.pytorch import PyTorchDataDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.internal.ops import all_reduce_metrics, pytorch_ops
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from sizes import BATCH, LABS, RATE, ROUNDS, STEPS
from workload import Cells, Net, report, right


class ScoredNet(Net):
    """The model, with the two methods that pfl asks for."""

    def loss(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.train()(images), labels.long())

    def metrics(self, images: torch.Tensor, labels: torch.Tensor) -> dict[str, Weighted]:
        return {"accuracy": Weighted(right(self, [(images, labels)]), len(labels))}


class Averaging(FederatedAveraging):
    """Without the scoring of each lab's training images, which the other programs do not do."""

    def get_next_central_contexts(self, *given: Any) -> Any:
        contexts, *rest = super().get_next_central_contexts(*given)
        return contexts and tuple(replace(each, do_evaluation=False) for each in contexts), *rest


class Validation(TrainingProcessCallback):
    """One pass after each round. pfl's own callback adds one before training, on every process."""

    def after_central_iteration(self, _: Metrics, model: PyTorchModel, **__: int) -> tuple[bool, Metrics]:
        return False, evaluate(model, "validation")


def evaluate(model: PyTorchModel, split: str) -> Metrics:
    """The processes share the images out."""
    own = PyTorchDataDataset(Cells(split, *range(LABS))).get_worker_partition()
    return all_reduce_metrics(model.evaluate(own, eval_params=NNEvalHyperParams(BATCH)))


def main() -> None:
    torch.manual_seed(0)  # every process must begin with the same head
    network = ScoredNet()
    model = PyTorchModel(network, torch.optim.AdamW, torch.optim.SGD(network.parameters(), lr=1))
    labs = FederatedDataset(
        lambda lab: PyTorchDataDataset(Cells("train", lab), shuffle=True),
        get_user_sampler("minimize_reuse", list(range(LABS))),
        dict.fromkeys(range(LABS), STEPS),  # their work. Without it a round can take one lab twice
    )
    Averaging().run(
        NNAlgorithmParams(ROUNDS, evaluation_frequency=1, train_cohort_size=LABS, val_cohort_size=None),
        SimulatedBackend(labs, None, [WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_num_epochs=None, local_num_steps=STEPS, local_learning_rate=RATE, local_batch_size=BATCH
        ),
        callbacks=[Validation()],
    )
    accuracy = evaluate(model, "test").to_simple_dict()["Accuracy"]
    if not pytorch_ops.distributed.global_rank:
        report(accuracy=float(accuracy))


if __name__ == "__main__":
    main()
