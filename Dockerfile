# Targets: redis, server (coordinator, API and Flower), collective (a server with PyTorch), worker and gpu-worker.
# Each base image must be Debian's, or derived from it.
ARG PYTHON_IMAGE=python:3.12-slim-bookworm
ARG REDIS_IMAGE=redis:7.4-bookworm


FROM ${REDIS_IMAGE} AS redis
RUN install --directory --owner redis --group redis /data /secrets
COPY scripts/container/redis /usr/local/bin/regatta-redis
USER redis
WORKDIR /data
ENTRYPOINT ["regatta-redis"]


# Dependencies are installed for an empty project, so that a change to the code does not fetch them again.
FROM ${PYTHON_IMAGE} AS client-packages
ENV PATH=/opt/regatta/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY pyproject.toml requirements.txt ./
RUN python3 -m venv /opt/regatta \
    && mkdir orchestrator workers \
    && touch README.md \
    && pip install --constraint requirements.txt . hatchling


FROM client-packages AS project
COPY README.md ./
COPY orchestrator orchestrator
COPY workers workers
RUN pip install --no-deps --no-build-isolation --ignore-installed --prefix /project .


FROM ${PYTHON_IMAGE} AS runtime
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --create-home regatta \
    && install --directory --owner regatta --group regatta /data /cache /claims /weights
ENV PATH=/opt/regatta/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    REGATTA_DATA_DIR=/data \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/kernels
WORKDIR /data
ENTRYPOINT ["regatta"]


FROM client-packages AS server-packages
RUN pip install --constraint requirements.txt ".[server,flower]"

FROM runtime AS server
COPY --from=server-packages /opt/regatta /opt/regatta
COPY --from=project /project /opt/regatta
USER 10001
CMD ["api"]


FROM runtime AS worker-runtime
# Paddle links to it, and its wheel does not bring it.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*
CMD ["worker"]

FROM client-packages AS worker-packages
RUN pip install --constraint requirements.txt ".[worker]"

FROM worker-runtime AS worker
COPY --from=worker-packages /opt/regatta /opt/regatta
COPY --from=project /project /opt/regatta
USER 10001


# These stay last, because a builder without BuildKit builds every stage above its target.
FROM client-packages AS gpu-worker-packages
ARG PADDLE_INDEX=https://www.paddlepaddle.org.cn/packages/stable/cu126/
# The wheel depends on NVIDIA's CUDA libraries, so the host needs to supply only the driver.
# Triton needs version 580 of it for Hopper and later GPUs.
# It may also pin NVIDIA's Python bindings to its own version of CUDA, so our pin of those is left out.
RUN sed --in-place '/^cuda-/d' requirements.txt \
    && pip install --constraint requirements.txt --extra-index-url "$PADDLE_INDEX" ".[gpu]" \
    "$(sed -n 's/^paddlepaddle==/paddlepaddle-gpu==/p' requirements.txt)"

FROM worker-runtime AS gpu-worker
# Triton builds a small C module at its first launch. That needs a compiler and Python's headers, which the official
# Python image has and Debian's own Python lacks.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
        $(test -e "$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" || echo python3-dev) \
    && rm -rf /var/lib/apt/lists/*
ENV TRITON_CACHE_DIR=/cache/triton
COPY --from=gpu-worker-packages /opt/regatta /opt/regatta
COPY --from=project /project /opt/regatta
COPY scripts/container/claim-gpu /usr/local/bin/
USER 10001
ENTRYPOINT ["claim-gpu", "/claims", "regatta"]
CMD ["worker", "--device", "gpu"]


FROM server-packages AS collective-packages
# PyTorch pins its own Triton and CUDA bindings.
RUN sed --in-place '/^cuda-\|^triton/d' requirements.txt \
    && pip install --constraint requirements.txt ".[collective]"

FROM runtime AS collective
COPY --from=collective-packages /opt/regatta /opt/regatta
COPY --from=project /project /opt/regatta
USER 10001
CMD ["api"]
