# From the repository's root: docker build -f examples/container/Dockerfile -t shop .
FROM python:3.15-slim
COPY . /src
RUN pip install --no-cache-dir /src fastapi uvicorn
COPY examples/fastapi_app.py /app/
WORKDIR /app
USER 65534
# With --workers there is a master, which can kill one runaway worker before the kernel kills the container.
ENTRYPOINT ["uvicorn", "fastapi_app:app", "--workers", "2", "--host", "0.0.0.0", "--port", "8000"]
