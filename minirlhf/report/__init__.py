"""Runs on one self-contained HTML page. It needs matplotlib, and not torch."""
