"""Dask graphs: inputs, samples, the base pool, pairwise sums, tuning and chunk plans."""
