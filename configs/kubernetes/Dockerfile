# From the root of a clone: docker build -f configs/kubernetes/Dockerfile -t forkd .
FROM golang:1.26-trixie AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -ldflags='-s -w' -o /out/ ./cmd/forkd ./cmd/forkd-agent

# `forkd setup` puts Firecracker, the kernel and the default image into the data directory.
FROM debian:trixie-slim
RUN apt-get update \
	&& apt-get install -y --no-install-recommends ca-certificates debian-archive-keyring e2fsprogs fuse3 mmdebstrap util-linux \
	&& rm -rf /var/lib/apt/lists/*
COPY --from=build /out/ /usr/local/bin/
COPY configs/kubernetes/leave-pod /usr/local/bin/
CMD ["forkd", "serve"]
