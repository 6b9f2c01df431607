"""The first two steps of KFC: Bregman k-means, and a model in each cluster."""
