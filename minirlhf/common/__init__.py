"""Flags, messages, errors and finding files. Nothing here imports torch."""
