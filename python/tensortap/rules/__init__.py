"""The built-in rules. docs/rules.md describes them."""

from tensortap._rule import MissingDataError
from tensortap.rules._activations import DeadRelu, SaturatedActivation
from tensortap.rules._gradients import VanishingGradient
from tensortap.rules._initialization import PoorWeightInitialization
from tensortap.rules._losses import LossNotDecreasing, Overfit, Overtraining
from tensortap.rules._nonfinite import Nonfinite
from tensortap.rules._runs import SimilarAcrossRuns, StalledTraining
from tensortap.rules._updates import UnchangedTensor, WeightUpdateRatio
from tensortap.rules._values import AllZero, ExplodingTensor, TensorVariance

__all__ = [
    "AllZero",
    "DeadRelu",
    "ExplodingTensor",
    "LossNotDecreasing",
    "MissingDataError",
    "Nonfinite",
    "Overfit",
    "Overtraining",
    "PoorWeightInitialization",
    "SaturatedActivation",
    "SimilarAcrossRuns",
    "StalledTraining",
    "TensorVariance",
    "UnchangedTensor",
    "VanishingGradient",
    "WeightUpdateRatio",
]
