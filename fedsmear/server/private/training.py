"""Private training: first the head on frozen features, then, if planned, DP-SGD on the whole network.

Each round is one step. Labs send a noised gradient sum and keep no state, and the coordinator takes the step.
"""

import math
from typing import Any

import numpy as np

from fedsmear.models.weights import Weights
from fedsmear.privacy.gradients import trainable
from fedsmear.progress import progress_bar
from fedsmear.protocol.budget import checkpoints
from fedsmear.protocol.noised import HeadGradient, NetworkGradient, NoisedAccuracy
from fedsmear.protocol.promise import summed_noise
from fedsmear.protocol.requests import Extract
from fedsmear.server.checkpoint import Checkpoint, TrainingState
from fedsmear.server.federation import Federation

AVERAGED_SHARE = 0.25  # the model offered is a moving average over about this share of the rounds so far


def train_backbones(federation: Federation, checkpoint: Checkpoint, census: dict[str, Any]) -> dict[str, Any]:
    plan, results = federation.plan, {}
    rounds = checkpoints(plan)[-1]
    with progress_bar("Training", rounds * len(plan.trained), "rounds") as bar:
        for member, backbone in enumerate(plan.trained):
            state = checkpoint.state(member)
            trainer = _Trainer(federation, member, state, census)
            bar.n = bar.last_print_n = member * rounds + len(state.history)
            for number in range(len(state.history) + 1, rounds + 1):
                trainer.take_round(number)
                checkpoint.keep_state(member, state)
                bar.update()
            results[backbone.name] = state.summary(backbone.parameters)
    return results


class _Trainer:
    def __init__(self, federation: Federation, member: int, state: TrainingState, census: dict[str, Any]) -> None:
        self._federation, self._member, self._progress = federation, member, state
        self._plan, self._census = federation.plan, census
        self._privacy = self._plan.settings.privacy
        # A noised count can be tiny or negative, and dividing by it would make the steps wild.
        self._units = max(census["units"]["train"], 2 * census["noise"])
        network = self._plan.backbones[member].network()
        self._head = network.head_places()
        if self._privacy.finetune_rounds:
            self._moved = trainable(network, network.blank_image())
        if len(state.history) < self._privacy.head_rounds:
            federation.broadcast(Extract(member=member), state.current)

    def take_round(self, number: int) -> None:
        state, privacy = self._progress, self._privacy
        average = state.average or state.current
        # Fine-tuning starts from the averaged head, and then keeps an average of its own.
        parameters = (average if number == privacy.head_rounds + 1 else state.current)["parameters"].copy()
        if number <= privacy.head_rounds:
            request = HeadGradient(member=self._member, round=number)
            gradient = self._federation.aggregate(request, {"head": parameters[self._head]})["sums"]
            parameters[self._head] -= privacy.head_lr * gradient / self._units
            steps = number
        else:
            weights = state.current | {"parameters": parameters}
            gradient = self._federation.aggregate(NetworkGradient(member=self._member, round=number), weights)["sums"]
            parameters -= privacy.finetune_lr * self._moved * gradient / (self._units * privacy.sample_rate)
            steps = number - privacy.head_rounds
        state.current = state.current | {"parameters": parameters}
        share = np.float32(min(1, 1 / (AVERAGED_SHARE * steps)))
        state.average = average | {"parameters": average["parameters"] + share * (parameters - average["parameters"])}
        state.history.append({"round": number})
        if number in checkpoints(self._plan):
            self._consider(number, state.average)

    def _consider(self, number: int, weights: Weights) -> None:
        """A later round wins, unless validation shows beyond its noise that it is worse."""
        state = self._progress
        if self._census["can_choose"]:
            wrong, right = self._federation.aggregate(NoisedAccuracy(member=self._member, round=number), weights)[
                "sums"
            ]
            units = self._census["units"]["validation"]
            accuracy = state.history[-1]["validation_accuracy"] = float(0.5 + (right - wrong) / (2 * units))
            best = state.history[state.best_round - 1]["validation_accuracy"] if state.best_round else -math.inf
            if accuracy < best - 2 * summed_noise(self._plan, "accuracy") / units:
                return
        state.best, state.best_round = weights, number
