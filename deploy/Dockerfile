# From the repository's root: docker build -f deploy/Dockerfile --target store -t bpb-store .
FROM rust:1.100-trixie AS stores
WORKDIR /src
COPY . .
RUN make build-stores

FROM stores AS everything
RUN apt-get update && apt-get install -y --no-install-recommends python3-pip
RUN make build CUDA=1 CACHE=/opt/bpb

FROM debian:trixie-slim AS store
COPY --from=stores /src/target/release/bpb /src/target/release/bpb-store /usr/local/bin/
USER 10001
ENTRYPOINT ["bpb-store"]

FROM store AS trainer
COPY --from=everything /opt/bpb /opt/bpb
COPY --from=everything /src/target/release/bpb-train /usr/local/bin/
ENTRYPOINT ["bpb-train"]
