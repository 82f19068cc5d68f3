"""Chooses the fastest plan that fits a budget, for any `Step`. `planner` is the way in."""
