# For the Dask Kubernetes operator. Push the Dockerfile's image and put its name here.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: kfc-dask
spec:
  worker:
    replicas: 4
    spec:
      containers:
        - name: worker
          image: kfc-dask:latest
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "2", --memory-limit, 4GiB]
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: kfc-dask:latest
          args: [dask, scheduler]
          env:
            # The operator scales through /api/v1, which a scheduler does not serve by default.
            - name: DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES
              value: >-
                ["distributed.http.scheduler.api", "distributed.http.scheduler.prometheus",
                "distributed.http.scheduler.info", "distributed.http.scheduler.json",
                "distributed.http.health", "distributed.http.statics"]
            # A task is not at fault when its pod is evicted.
            - {name: DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES, value: "10"}
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: kfc-dask
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard}
---
apiVersion: kubernetes.dask.org/v1
kind: DaskAutoscaler
metadata:
  name: kfc-dask
spec:
  cluster: kfc-dask
  minimum: 1
  maximum: 40
