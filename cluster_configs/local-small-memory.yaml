# Two workers of 1 GB. Chunk sizes shrink to fit, and waiting results spill to disk.
cluster:
  class: distributed.LocalCluster
  n_workers: 2
  threads_per_worker: 1
  memory_limit: 1GB

distributed:
  scheduler:
    worker-saturation: 1.0  # read no block before a core is free for it
  worker:
    memory:
      spill: 0.75
      pause: 0.88
