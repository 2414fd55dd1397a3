FROM python:3.11-slim AS build
COPY . /source
RUN python -m venv /opt/execproof \
    && /opt/execproof/bin/pip install --no-cache-dir --constraint /source/constraints.txt \
       "/source[server,redis,registry]"

FROM python:3.11-slim
COPY --from=build /opt/execproof /opt/execproof
# A new named volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --create-home execproof \
    && install -d -o execproof -g execproof /data /volumes/worker /volumes/agent /volumes/kafka /volumes/clickhouse
ENV PATH=/opt/execproof/bin:$PATH PYTHONUNBUFFERED=1
USER execproof
WORKDIR /data
CMD ["execproof", "worker"]
