"""RLHF from scratch on PyTorch. The training loops are the train_*.py scripts."""

__version__ = "0.1.0"
