"""Clusters from config files, and the chunk tuner."""
