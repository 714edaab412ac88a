"""Record and replay."""

from zoo.graph.pool import Pool
from zoo.graph.replay import can_record, replayable

__all__ = ["Pool", "can_record", "replayable"]
