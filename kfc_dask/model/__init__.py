"""What a fit produces: immutable objects whose methods map rows to results."""
