"""PyTorch layers and architectures: the only definition of each model."""

from gnorm.nn.architectures import ARCHITECTURES
from gnorm.nn.config import ModelConfig
from gnorm.nn.gates import GCT, GateNorm
from gnorm.nn.reporter import Reporter

__all__ = ["ARCHITECTURES", "GCT", "GateNorm", "ModelConfig", "Reporter"]
