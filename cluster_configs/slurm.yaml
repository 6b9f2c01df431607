# Workers as SLURM jobs, started and stopped with the work. Needs the jobqueue extra.
# The data, the model and the output must be on a file system that every node sees.
cluster:
  class: dask_jobqueue.SLURMCluster

jobqueue:
  slurm:
    name: kfc-dask
    cores: 8
    processes: 8
    memory: 16GB
    walltime: "01:00:00"
    # Workers retire before the wall time, at different moments, and hand their results on.
    worker-extra-args: ["--lifetime", "53m", "--lifetime-stagger", "4m"]
    log-directory: dask-worker-logs
    scheduler-options:
      dashboard_address: "127.0.0.1:8787"
    # queue: normal
    # account: my-project
    # interface: ib0
    # local-directory: /scratch

distributed:
  adaptive:  # in workers; `connect` asks for whole jobs of `processes` workers each
    minimum: 8
    maximum: 160
  scheduler:
    allowed-failures: 10  # a task is not at fault when the queue ends its worker
