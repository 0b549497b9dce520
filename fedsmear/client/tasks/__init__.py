"""What a lab computes. Only the gate calls these, and only it turns a result into a reply."""

from collections.abc import Callable
from typing import Any

from fedsmear.client.lab import Work
from fedsmear.client.tasks import (
    boxes,
    census,
    drift,
    features,
    histograms,
    noised_boxes,
    noised_counts,
    noised_gradients,
    noised_heads,
    result,
    score,
    train,
)
from fedsmear.privacy.mechanism import Query
from fedsmear.protocol import detection, heads, noised, requests
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.noised_heads import LeafSums, LogisticGradient, Moments

Tasks = dict[type[requests.Request], Callable[[Work, Any, Arrays], Arrays]]
TASKS: Tasks = {
    requests.Census: census.census,
    requests.Train: train.train,
    requests.Validate: train.validate,
    requests.Predict: score.predict,
    requests.Extract: features.extract,
    requests.DriftMoments: drift.drift_moments,
    requests.ValidationRows: score.validation_rows,
    requests.TemperatureLosses: score.temperature_losses,
    requests.BlendCounts: score.blend_counts,
    requests.TestTally: score.tally_test,
    requests.TestSpread: score.spread_test,
    requests.Deliver: result.deliver,
    heads.FeatureMoments: features.feature_moments,
    heads.FeatureProducts: features.feature_products,
    heads.Prepare: features.prepare,
    heads.ClassMoments: features.class_moments,
    heads.FineCounts: features.fine_counts,
    heads.Bin: features.sort_into_bins,
    heads.Histograms: histograms.histograms,
    heads.Lift: features.lift,
    heads.LossGradient: features.loss_gradient,
    heads.CellPatients: features.cell_patients,
    heads.CellSums: features.cell_patients,
    heads.HeadLosses: features.head_losses,
    detection.FieldCensus: boxes.field_census,
    detection.ValidateBoxes: boxes.validate_boxes,
    detection.FindBoxes: boxes.find_boxes,
    detection.MatchCounts: boxes.match_counts,
    detection.MatchTally: boxes.match_tally,
    detection.MatchSpread: boxes.spread_matches,
    detection.DeliverDetector: result.deliver,
}
# These give no answer, only a query for `private_sum`.
NoisedTasks = dict[type[requests.Request], Callable[[Work, Any, Arrays], Query]]
NOISED_TASKS: NoisedTasks = {
    noised.Census: noised_counts.census,
    noised.HeadGradient: noised_gradients.head_gradient,
    noised.NetworkGradient: noised_gradients.network_gradient,
    noised.Accuracy: noised_counts.accuracy,
    noised.Reliability: noised_counts.reliability,
    noised.Blends: noised_counts.blends,
    noised.Positives: noised_counts.positives,
    noised.TestCounts: noised_counts.count_test,
    Moments: noised_heads.moments,
    LogisticGradient: noised_heads.logistic_gradient,
    LeafSums: noised_heads.leaf_sums,
    detection.NoisedFieldCensus: noised_boxes.field_census,
    detection.DetectorGradient: noised_boxes.detector_gradient,
    detection.NoisedMatches: noised_boxes.matches,
}
