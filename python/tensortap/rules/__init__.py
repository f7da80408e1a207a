"""The built-in rules. docs/rules.md describes them. Pass them to `Trial.check`."""

from tensortap.rules._activations import DeadRelu, SaturatedActivation
from tensortap.rules._attention import AttentionLogits
from tensortap.rules._base import MissingDataError
from tensortap.rules._incidents import Manual, Spike
from tensortap.rules._initialization import PoorWeightInitialization
from tensortap.rules._inputs import UnnormalizedInput
from tensortap.rules._labels import ClassImbalance, Confusion, PaddingRatio
from tensortap.rules._loop import (
    GradientsNotCleared,
    NoGradient,
    OptimizerNeverStepped,
    TrainingInEvalMode,
    UpdatesRoundAway,
)
from tensortap.rules._losses import LossNotDecreasing, Overfit, Overtraining
from tensortap.rules._replicas import ReplicasDiverged
from tensortap.rules._runs import SimilarAcrossRuns, StalledTraining
from tensortap.rules._updates import UnchangedTensor, VanishingGradient, WeightUpdateRatio
from tensortap.rules._values import AllZero, ExplodingTensor, Nonfinite, TensorVariance

__all__ = [
    "AllZero",
    "AttentionLogits",
    "ClassImbalance",
    "Confusion",
    "DeadRelu",
    "ExplodingTensor",
    "GradientsNotCleared",
    "LossNotDecreasing",
    "Manual",
    "MissingDataError",
    "NoGradient",
    "Nonfinite",
    "OptimizerNeverStepped",
    "Overfit",
    "Overtraining",
    "PaddingRatio",
    "PoorWeightInitialization",
    "ReplicasDiverged",
    "SaturatedActivation",
    "SimilarAcrossRuns",
    "Spike",
    "StalledTraining",
    "TensorVariance",
    "TrainingInEvalMode",
    "UnchangedTensor",
    "UnnormalizedInput",
    "UpdatesRoundAway",
    "VanishingGradient",
    "WeightUpdateRatio",
]
