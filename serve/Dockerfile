# From the root of the checkout:
#   docker build -f serve/Dockerfile -t haltwise-serve .
#   docker run -p 8080:8080 -v "$PWD:/model:ro" haltwise-serve /model/fast.onnx
FROM python:3.12-slim
COPY LICENSE constraints.txt /source/
COPY src /source/src
COPY serve/pyproject.toml /source/serve/
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source/serve
USER nobody
EXPOSE 8080
ENTRYPOINT ["haltwise", "serve", "--host", "0.0.0.0"]
