# The server, for NVIDIA cards. docs/installing.md says how to run it.
ARG CUDA=13.0.2

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS build
WORKDIR /src
COPY tools/setup.sh tools/
RUN tools/setup.sh build bundle
COPY . .
RUN make bundle CUDA=ON

# The bundle has its libraries, and CUDA's runtime is linked in. The host provides the driver.
FROM ubuntu:24.04
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 1000 -g 1000 /cache
COPY --from=build /src/build/bundle /opt/gloam
ENV PATH=/opt/gloam:$PATH XDG_CACHE_HOME=/cache NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000
VOLUME /cache
EXPOSE 8080
ENTRYPOINT ["gloam", "serve", "--host", "0.0.0.0"]
CMD ["demo"]
