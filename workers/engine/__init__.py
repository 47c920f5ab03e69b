"""An engine is one model replica, and knows nothing of Redis or Celery. It runs wherever NumPy and its back end do."""

from workers.engine.engine import Engine
from workers.engine.output import StepOutput
from workers.engine.protocol import EngineProtocol
from workers.model.weights import Weights
from workers.scheduling.stats import EngineStats

__all__ = ["Engine", "EngineProtocol", "EngineStats", "StepOutput", "Weights"]
