"""The fit of the Auto estimators."""
