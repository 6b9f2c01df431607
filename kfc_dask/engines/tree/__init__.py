"""Approximate kernel sums through one k-d tree over all calibration rows."""
