# An emulator of AWS's 2.21 image, for those who cannot pull it. From the project's root:
#   docker build -f docker/Dockerfile --build-arg BASE=python:3.12-slim -t inference-kit-emulator .
# BASE is any glibc image with bash and a python3.12 that has venv.
ARG BASE
FROM ${BASE}

ENV PYTHONDONTWRITEBYTECODE=1 PYTHONUNBUFFERED=1 PYTHONIOENCODING=UTF-8 LANG=C.UTF-8 \
    UV_NO_CACHE=1 UV_PYTHON_DOWNLOADS=never

# /opt/kit holds the embedded server and TensorFlow. The script cannot import from it.
RUN python3.12 -m venv /opt/kit && /opt/kit/bin/pip install --no-cache-dir uv
COPY pyproject.toml README.md /src/
COPY templates /src/templates
COPY inference_kit /src/inference_kit
RUN /opt/kit/bin/uv pip install --python /opt/kit/bin/python "/src[local]"

# /opt/venv holds the real image's packages, at their versions, and nothing else.
RUN python3.12 -m venv /opt/venv \
 && /opt/kit/bin/python -c 'from inference_kit.tools.targets import get_target; \
print(*map("".join, get_target("2.21").packages.items()), sep="\n")' \
  | /opt/kit/bin/uv pip install --python /opt/venv/bin/python --no-deps --requirements -

COPY docker/serve /sagemaker/serve
ENV PATH=/opt/venv/bin:${PATH}:/sagemaker SAGEMAKER_TFS_VERSION=2.21
EXPOSE 8080
# As in the real image, the entry point runs its arguments, and SageMaker passes `serve`.
ENTRYPOINT ["bash", "-c", "exec \"$@\"", "entrypoint"]
CMD ["serve"]
