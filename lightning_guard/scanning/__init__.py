"""Checks a dataset before training."""

from lightning_guard.scanning.survey import scan

__all__ = ["scan"]
