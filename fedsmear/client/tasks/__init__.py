"""What a lab computes. Only the gate calls these, and only it turns a result into a reply."""

from collections.abc import Callable
from typing import Any

from fedsmear.client.lab import LabContext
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
from fedsmear.protocol.detection import (
    DeliverDetector,
    DetectorGradient,
    FieldCensus,
    FindBoxes,
    MatchCounts,
    MatchSpread,
    MatchTally,
    NoisedFieldCensus,
    NoisedMatches,
    ValidateBoxes,
)
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.heads import (
    Bin,
    CellPatients,
    CellSums,
    ClassMoments,
    FeatureMoments,
    FeatureProducts,
    FineCounts,
    FourierFeatures,
    HeadLosses,
    Histograms,
    LossGradient,
    Prepare,
)
from fedsmear.protocol.noised import (
    HeadGradient,
    NetworkGradient,
    NoisedAccuracy,
    NoisedBlends,
    NoisedCensus,
    NoisedPositives,
    NoisedReliability,
    NoisedTestCounts,
)
from fedsmear.protocol.noised_heads import LeafSums, LogisticGradient, NoisedMoments
from fedsmear.protocol.requests import (
    BlendCounts,
    Census,
    Deliver,
    DriftMoments,
    Extract,
    Predict,
    Request,
    TemperatureLosses,
    TestSpread,
    TestTally,
    Train,
    Validate,
    ValidationRows,
)

Tasks = dict[type[Request], Callable[[LabContext, Any, Arrays], Arrays]]
TASKS: Tasks = {
    Census: census.census,
    Train: train.train,
    Validate: train.validate,
    Predict: score.predict,
    Extract: features.extract,
    DriftMoments: drift.drift_moments,
    ValidationRows: score.validation_rows,
    TemperatureLosses: score.temperature_losses,
    BlendCounts: score.blend_counts,
    TestTally: score.tally_test,
    TestSpread: score.spread_test,
    Deliver: result.deliver,
    FeatureMoments: features.feature_moments,
    FeatureProducts: features.feature_products,
    Prepare: features.prepare,
    ClassMoments: features.class_moments,
    FineCounts: features.fine_counts,
    Bin: features.sort_into_bins,
    Histograms: histograms.histograms,
    FourierFeatures: features.keep_fourier_features,
    LossGradient: features.loss_gradient,
    CellPatients: features.cell_patients,
    CellSums: features.cell_patients,
    HeadLosses: features.head_losses,
    FieldCensus: boxes.field_census,
    ValidateBoxes: boxes.validate_boxes,
    FindBoxes: boxes.find_boxes,
    MatchCounts: boxes.match_counts,
    MatchTally: boxes.match_tally,
    MatchSpread: boxes.spread_matches,
    DeliverDetector: result.deliver,
}
# These give no answer, only a query for `private_sum`.
NoisedTasks = dict[type[Request], Callable[[LabContext, Any, Arrays], Query]]
NOISED_TASKS: NoisedTasks = {
    NoisedCensus: noised_counts.census,
    HeadGradient: noised_gradients.head_gradient,
    NetworkGradient: noised_gradients.network_gradient,
    NoisedAccuracy: noised_counts.accuracy,
    NoisedReliability: noised_counts.reliability,
    NoisedBlends: noised_counts.blends,
    NoisedPositives: noised_counts.positives,
    NoisedTestCounts: noised_counts.count_test,
    NoisedMoments: noised_heads.moments,
    LogisticGradient: noised_heads.logistic_gradient,
    LeafSums: noised_heads.leaf_sums,
    NoisedFieldCensus: noised_boxes.field_census,
    DetectorGradient: noised_boxes.detector_gradient,
    NoisedMatches: noised_boxes.matches,
}
