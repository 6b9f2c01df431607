"""The kernel smoother: calibration rows, their embedding, and the sum over them."""
