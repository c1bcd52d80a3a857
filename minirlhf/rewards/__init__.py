"""Rewards: text -> score. They take text, so they needn't share the policy's tokenizer."""

from minirlhf.rewards.reward import Reward
from minirlhf.rewards.sample import Sample

__all__ = ["Reward", "Sample"]
