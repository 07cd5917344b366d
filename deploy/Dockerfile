# From the repository's root. See docs/kubernetes.md.
#   docker build -f deploy/Dockerfile -t kvresume:0.1.0 .
#   docker build -f deploy/Dockerfile -t vllm-router:0.1.17 --target router .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0

FROM python:3.12-slim AS router
RUN pip install --no-cache-dir vllm-router==0.1.17
USER 2000:0
ENTRYPOINT ["vllm-router"]

FROM ${VLLM_IMAGE} AS engine
# LMCache's own requirements would downgrade vLLM's.
RUN --mount=type=bind,target=/src \
    python3 -m pip install --no-cache-dir /src \
    && python3 -m pip install --no-cache-dir --no-deps lmcache==0.5.7.post1
ENV VLLM_NO_USAGE_STATS=1 \
    DO_NOT_TRACK=1 \
    LMCACHE_TRACK_USAGE=false \
    HF_HUB_DISABLE_TELEMETRY=1 \
    HOME=/home/vllm
# The user that vLLM's image provides.
USER 2000:0
WORKDIR /home/vllm
# `kvresume serve` replaces itself with vLLM, which therefore gets SIGTERM.
ENTRYPOINT ["kvresume", "serve"]
