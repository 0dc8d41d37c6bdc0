# hack/image.sh builds the same image with no builder; a test compares the two.
ARG BUILDER=golang:1.26
FROM ${BUILDER} AS build
WORKDIR /src
COPY go.mod go.sum ./
COPY cmd cmd
COPY pkg pkg
ARG VERSION=devel
RUN CGO_ENABLED=0 go build -tags grpcnotrace -trimpath -buildvcs=false \
    -ldflags "-s -w -X github.com/fusewatch/fusewatch/pkg/cli.version=${VERSION}" -o /fusewatch ./cmd/fusewatch

FROM scratch
COPY --from=build /fusewatch /usr/local/bin/fusewatch
ENTRYPOINT ["/usr/local/bin/fusewatch"]
CMD ["run"]
