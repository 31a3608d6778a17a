# One image serves the coordinator and the sites. From the root of a checkout:
#
#   docker build --file deploy/Dockerfile --tag fedloom:cpu .
#   docker build --file deploy/Dockerfile --tag fedloom:cuda --build-arg DEVICE=cuda .
#   docker build --file deploy/Dockerfile --tag fedloom:site --build-arg EXTRAS= .
ARG DEVICE=cpu

FROM python:3.11-slim-bookworm AS base

FROM base AS venv
RUN python -m venv /opt/fedloom
ENV PATH=/opt/fedloom/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY constraints.txt .

# Without --no-deps, pip would look on this index for pinned versions that only PyPI has.
FROM venv AS torch-cpu
RUN pip install --constraint constraints.txt --no-deps \
    --index-url https://download.pytorch.org/whl/cpu torch

# PyPI's build brings CUDA's libraries along, and the container runtime adds the driver.
FROM venv AS torch-cuda
RUN pip install --constraint constraints.txt torch

FROM torch-${DEVICE} AS build
# Enough for any job in either role. A site that does no voting, ROUGE or 4 bits needs none.
ARG EXTRAS=coordinator,synthetic-text,shared-noise,rouge,four-bit
COPY . .
RUN pip install --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"

FROM base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends nginx tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 fedloom \
    && useradd --uid 10001 --gid 10001 --no-create-home --home-dir /tmp fedloom \
    && install --directory --owner 10001 --group 10001 --mode 0700 /state
COPY --from=build /opt/fedloom /opt/fedloom
# USER: torch asks for the user's name, which an id chosen at run time lacks in /etc/passwd.
ENV PATH=/opt/fedloom/bin:$PATH \
    HF_HOME=/state/huggingface \
    HOME=/tmp \
    PYTHONUNBUFFERED=1 \
    USER=fedloom
USER 10001:10001
EXPOSE 8443 8444
# tini collects the processes that a killed daemon leaves behind.
ENTRYPOINT ["tini", "--", "fedloom"]
CMD ["--help"]
