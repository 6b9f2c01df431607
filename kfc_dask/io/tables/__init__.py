"""Tables in files: reading them by column name, preparing them for a model, writing results."""
