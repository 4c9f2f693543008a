# torch 2.11, CUDA 13.0 and Triton 3.6 are the releases that the published figures were measured on.
FROM pytorch/pytorch:2.11.0-cuda13.0-cudnn9-runtime

# Triton builds a C module for launching its kernels. Ubuntu drops superseded versions, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/surestep
COPY pyproject.toml README.md LICENSE ./
COPY src src
COPY compat compat
RUN python -m pip install --no-cache-dir --break-system-packages "./[serve,train]" peft==0.22.0 ./compat

# Open to any user, so that `docker run --user` works too.
RUN useradd --uid 10001 --no-create-home surestep \
    && install --directory --mode 1777 /cache/home /cache/huggingface /cache/triton /data
ENV HOME=/cache/home USER=surestep HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton
VOLUME ["/cache/huggingface", "/cache/triton"]
USER 10001
WORKDIR /data
EXPOSE 8000

ENTRYPOINT ["surestep"]
CMD ["doctor"]
