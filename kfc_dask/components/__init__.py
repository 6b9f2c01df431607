"""Distances, kernels, aggregators and losses: their names and formulas."""
