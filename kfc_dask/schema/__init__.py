"""What each column of a table is, and the way from a table to numbers."""
