# The server, on the CPU. docs/deploying.md says how to build and run it.
FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
RUN python -m venv /opt/foredraft
ENV PATH=/opt/foredraft/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt .
# PyPI's PyTorch brings several gigabytes of CUDA.
RUN pip install --constraint constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
COPY . .
RUN FOREDRAFT_REQUIRE_KERNELS=1 pip install --constraint constraints.txt .

FROM python:3.11-slim-bookworm
COPY --from=build /opt/foredraft /opt/foredraft
RUN useradd --uid 10001 --home-dir /cache foredraft && install --directory --owner foredraft --mode 700 /cache
USER 10001
ENV PATH=/opt/foredraft/bin:$PATH XDG_CACHE_HOME=/cache
# A container listens on all of its addresses. With an empty key the server refuses to start, so it is never open.
ENV FOREDRAFT_API_KEY=""
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["foredraft", "serve", "--host", "0.0.0.0"]
