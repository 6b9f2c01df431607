"""Compiled routines on one pair of blocks. Knows NumPy and Numba only."""
