"""Tables as Dask arrays of row blocks: inputs, samples, the pairwise reduction, the memory plan."""
