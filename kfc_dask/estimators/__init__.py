"""The scikit-learn classes. Each checks its arguments, fits a model and shows its parts."""
