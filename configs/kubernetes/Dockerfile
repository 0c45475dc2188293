# From the root of a clone: docker build -f configs/kubernetes/Dockerfile -t forkd .
FROM golang:1.26-trixie AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -ldflags='-s -w' -o /out/ ./cmd/forkd ./cmd/forkd-agent
# Firecracker goes into the image, since a host's /var may be mounted noexec.
RUN /out/forkd setup --firecracker-only --data-dir /fetched && cp /fetched/bin/firecracker-* /out/firecracker

# `forkd setup` puts the kernel and the default image into the data directory.
FROM debian:trixie-slim
RUN apt-get update \
	&& apt-get install -y --no-install-recommends ca-certificates debian-archive-keyring e2fsprogs fuse3 mmdebstrap util-linux \
	&& rm -rf /var/lib/apt/lists/*
COPY --from=build /out/ /usr/local/bin/
CMD ["forkd", "serve"]
