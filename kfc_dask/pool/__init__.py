"""Base estimators: their names, row budgets, training and cross-fitting."""
