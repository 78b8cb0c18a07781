# The image that helm/ runs. torch's wheel brings CUDA, and NIXL's brings UCX; the host supplies the driver.
FROM python:3.11-slim-bookworm

# Triton builds its launchers with a C compiler at run time. RDMA cards need their user-space drivers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

RUN --mount=target=/source,readwrite pip install --no-cache-dir torch==2.11.0 '/source[tracing]'

RUN useradd --uid 1000 --create-home baton
USER 1000
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and tells neither the loader nor Triton's linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 LIBRARY_PATH=/usr/local/nvidia/lib64
EXPOSE 8000 50051 7410
ENTRYPOINT ["baton"]
