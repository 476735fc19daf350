"""Measures a model, and chooses its cut, placement and order."""

from fpipe.planner.hardware import Hardware
from fpipe.planner.planning import plan
from fpipe.planner.plans import Plan

__all__ = ["Hardware", "Plan", "plan"]
