# One single-threaded worker a core, on loopback, sharing the machine's memory.
cluster:
  class: distributed.LocalCluster
  threads_per_worker: 1
  memory_limit: auto
