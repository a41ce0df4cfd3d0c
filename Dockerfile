# The CPU image:    docker build -t engine .
# For NVIDIA GPUs:  docker build -t engine --build-arg PLUGIN=cuda --build-arg TORCH_INDEX= .
# docs/deployment.md says how to run it.
ARG PYTHON=3.12

FROM python:${PYTHON}-bookworm AS build
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG PLUGIN=""
ARG EXTRAS=""
ENV PIP_NO_CACHE_DIR=1 PATH=/opt/engine/bin:$PATH
WORKDIR /source
COPY constraints.txt .
RUN python -m venv /opt/engine && pip install -c constraints.txt ${TORCH_INDEX:+-i "$TORCH_INDEX"} torch
COPY . .
RUN pip install -c constraints.txt ".${EXTRAS:+[$EXTRAS]}" \
    && if [ -n "$PLUGIN" ]; then pip install -c constraints.txt "./plugins/$PLUGIN"; fi

FROM python:${PYTHON}-slim-bookworm
# Triton and --compile build code at run time.
RUN apt-get update && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 engine \
    && install -d -o engine /cache
COPY --from=build /opt/engine /opt/engine
ENV PATH=/opt/engine/bin:$PATH HF_HOME=/cache/huggingface ENGINE_CACHE_DIR=/cache/engine
USER 1000
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
# It listens on every address, so it takes a key: ENGINE_API_KEY, or one that it makes and prints.
ENTRYPOINT ["engine", "serve", "--host", "0.0.0.0", "--generate-api-key"]
CMD ["HuggingFaceTB/SmolLM2-135M-Instruct"]
