# syntax=docker/dockerfile:1
# An image of perdure and your app. From the repository's root:
#
#     docker build -f deploy/Dockerfile --build-context app=FOLDER -t perdure-app .

# The build context named `app` takes the place of this stage.
FROM scratch AS app
COPY deploy/example/ /

FROM python:3.13-slim AS build
WORKDIR /opt/source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY streams/ streams/
COPY actors/ actors/
COPY supervisor/ supervisor/
COPY perdure/ perdure/
RUN python -m venv /opt/venv && /opt/venv/bin/pip install -q -c constraints.txt '.[postgres]'
WORKDIR /opt/app
COPY --from=app / ./
# A folder that has been developed in holds keys and data. Only what is left reaches the image.
RUN rm -rf .env .env.* .git .perdure .venv
RUN if [ -f requirements.txt ]; then /opt/venv/bin/pip install -q -r requirements.txt; fi

FROM python:3.13-slim
RUN useradd --uid 10001 --no-create-home --home-dir /tmp perdure
COPY --from=build /opt/venv/ /opt/venv/
COPY --from=build /opt/app/ /opt/app/
WORKDIR /opt/app
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 PERDURE_APP=main:app
# A number, so that Kubernetes can tell that it is not root.
USER 10001
EXPOSE 8642 9464
ENTRYPOINT ["perdure"]
CMD ["worker", "--metrics-host", "0.0.0.0", "--metrics-port", "9464"]
