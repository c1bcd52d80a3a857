"""Faster routes to the numbers that the algorithm describes."""
