"""Exact kernel sums over the rows that share a key, in time linear in the rows."""
