"""The ways to sum one block of queries over the calibration rows."""
