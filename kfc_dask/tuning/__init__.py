"""Cross-validation among the calibration rows, and the searches on top of it."""
