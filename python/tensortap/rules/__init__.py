"""The built-in rules. docs/rules.md describes them. Pass them to `Trial.check`."""

from tensortap.rules._activations import DeadRelu, SaturatedActivation
from tensortap.rules._base import MissingDataError
from tensortap.rules._incidents import Manual, Spike
from tensortap.rules._initialization import PoorWeightInitialization
from tensortap.rules._losses import LossNotDecreasing, Overfit, Overtraining
from tensortap.rules._runs import SimilarAcrossRuns, StalledTraining
from tensortap.rules._updates import UnchangedTensor, VanishingGradient, WeightUpdateRatio
from tensortap.rules._values import AllZero, ExplodingTensor, Nonfinite, TensorVariance

__all__ = [
    "AllZero",
    "DeadRelu",
    "ExplodingTensor",
    "LossNotDecreasing",
    "Manual",
    "MissingDataError",
    "Nonfinite",
    "Overfit",
    "Overtraining",
    "PoorWeightInitialization",
    "SaturatedActivation",
    "SimilarAcrossRuns",
    "Spike",
    "StalledTraining",
    "TensorVariance",
    "UnchangedTensor",
    "VanishingGradient",
    "WeightUpdateRatio",
]
