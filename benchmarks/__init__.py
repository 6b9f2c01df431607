"""Speed, memory and accuracy, as ratios from one run. ``make bench`` runs them all."""
