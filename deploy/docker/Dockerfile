# Build the image from the root of a checkout:
#   docker build -f deploy/docker/Dockerfile -t gradmesh:0.2.0 --build-arg DEVICE=cuda .
FROM mambaorg/micromamba:2.3.2 AS build
ARG DEVICE=cpu
ARG GRADMESH_COMMIT=unknown
USER root
WORKDIR /source
COPY . .
RUN GRADMESH_DEVICE=$DEVICE ./dev package conda && \
    CONDA_OVERRIDE_CUDA=13.0 micromamba create --yes --always-copy --prefix /opt/gradmesh \
      --channel ./dist --channel conda-forge gradmesh

FROM debian:12-slim
# tini forwards signals, and reaps the ranks of an mpirun that has died.
RUN apt-get update && apt-get install --yes --no-install-recommends libcap2-bin tini && \
    rm -rf /var/lib/apt/lists/* && \
    useradd --uid 1000 --create-home gradmesh && \
    install -d -o gradmesh /storage /secrets /var/lib/gradmesh
# This copy of setpriv passes IPC_LOCK to the worker, if the container has that capability.
RUN install -D /usr/bin/setpriv /usr/local/libexec/setpriv-ipc-lock && \
    setcap cap_ipc_lock=p /usr/local/libexec/setpriv-ipc-lock
COPY --from=build /opt/gradmesh /opt/gradmesh
ENV PATH=/opt/gradmesh/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Some hosted Kubernetes clusters mount the NVIDIA driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000
WORKDIR /home/gradmesh
ENTRYPOINT ["tini", "--"]
CMD ["gradmesh", "--help"]
