"""Intervals, quantiles and sets."""
