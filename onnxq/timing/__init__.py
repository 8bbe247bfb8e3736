"""`onnxq bench`: models timed side by side."""

from onnxq.timing.rounds import bench

__all__ = ["bench"]
