"""Learning the matrix A of the scaled distance |A (z - z')| from the calibration rows."""
