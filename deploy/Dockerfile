# One image for every service. From the repository's root:
#   docker build --file deploy/Dockerfile --tag tenure .

FROM python:3.11-slim-bookworm AS build
COPY . /source
RUN python -m venv /opt/tenure \
    && /opt/tenure/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source

FROM python:3.11-slim-bookworm
# Runners need bash and git. Tini reaps the processes that agents' commands leave behind.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bash git tini \
    && rm -r /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home tenure \
    && install --directory --owner tenure --group tenure /var/lib/tenure /workspace
COPY --from=build /opt/tenure /opt/tenure
# Only the command goes on the PATH, so that an agent's `pip` is not ours.
RUN ln --symbolic /opt/tenure/bin/tenure /usr/local/bin/tenure
ENV TENURE_HOME=/var/lib/tenure
USER 10001:10001
WORKDIR /workspace
ENTRYPOINT ["tini", "--", "tenure"]
