# From a pod in the same namespace. Give the data, model, output and --scratch as s3:// URLs.
scheduler-address: tcp://kfc-dask-scheduler:8786
