# A scheduler that already runs, with mutual TLS. Set KFC_TLS to the certificates' folder, and give
# the same file to the other processes:
#   DASK_CONFIG=existing-tls.yaml dask scheduler --host tls://ADDRESS --dashboard-address 127.0.0.1:8787
#   DASK_CONFIG=existing-tls.yaml dask worker tls://ADDRESS:8786 --nthreads 1 --nworkers auto
scheduler-address: tls://127.0.0.1:8786

distributed:
  comm:
    require-encryption: true
    tls:
      ca-file: ${KFC_TLS}/ca.pem
      scheduler: {cert: "${KFC_TLS}/scheduler.pem", key: "${KFC_TLS}/scheduler.key"}
      worker: {cert: "${KFC_TLS}/worker.pem", key: "${KFC_TLS}/worker.key"}
      client: {cert: "${KFC_TLS}/client.pem", key: "${KFC_TLS}/client.key"}
