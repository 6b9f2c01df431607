"""Storage: arrays, outputs and models in Zarr."""
