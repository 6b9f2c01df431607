# From the repository's root: docker build -f cluster_configs/kubernetes/Dockerfile -t kfc-dask .
FROM python:3.13-slim
# LightGBM's wheel needs OpenMP, which the slim image lacks.
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /src/
COPY kfc_dask /src/kfc_dask
RUN pip install --no-cache-dir "/src[s3]" && useradd --create-home --uid 1000 dask
USER 1000
WORKDIR /home/dask
# Compiled code depends on the node's CPU, so each pod makes its own.
ENV NUMBA_CACHE_DIR=/tmp/numba
