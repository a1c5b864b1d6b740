# docs/production.md#deploying has the commands, and the five secrets to put in deploy/.env.
name: perdure

x-app: &app
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    additional_contexts:
      app: ${APP_FOLDER:-example}
  # The app's own settings, such as a model's API key.
  env_file:
    - path: ${APP_FOLDER:-example}/.env
      required: false
  depends_on:
    redis: {condition: service_healthy}
    postgres: {condition: service_healthy}
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-environment: &environment
  PERDURE_APP: ${PERDURE_APP:-main:app}
  PERDURE_URL: redis://:${REDIS_PASSWORD:?make one with openssl rand -hex 32}@redis:6379
  PERDURE_HISTORY_URL: postgresql://perdure:${POSTGRES_PASSWORD:?make one with openssl rand -hex 32}@postgres:5432/perdure
  PERDURE_SEAL_KEY: ${PERDURE_SEAL_KEY:?make one with openssl rand -hex 32}

services:
  redis:
    image: redis:8
    # In this container and not one before it, because a restart after a power cut runs only this.
    # The image's own entry point then drops root.
    entrypoint: [sh, /etc/redis/repair-log.sh, /data, docker-entrypoint.sh]
    command:
      - redis-server
      - /etc/redis/redis.conf
      - --dir
      - /data
      - --bind
      - 0.0.0.0
      - --maxmemory
      - ${REDIS_MAXMEMORY:-2gb}
      - --requirepass
      - ${REDIS_PASSWORD:?make one with openssl rand -hex 32}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?make one with openssl rand -hex 32}
    healthcheck:
      test: [CMD-SHELL, "redis-cli -p 6379 ping | grep -q PONG"]
      interval: 5s
      # Loading a long log takes a while.
      start_period: 10m
    ports: ["127.0.0.1:6379:6379"]
    volumes:
      - ./redis.conf:/etc/redis/redis.conf:ro
      - ./repair-log.sh:/etc/redis/repair-log.sh:ro
      - redis:/data
    restart: unless-stopped

  # The history store.
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: perdure
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?make one with openssl rand -hex 32}
    healthcheck:
      # Over TCP, which the image keeps closed while it makes the database.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, perdure]
      interval: 5s
      start_period: 10m
    ports: ["127.0.0.1:5432:5432"]
    volumes:
      - postgres:/var/lib/postgresql/data
    restart: unless-stopped

  worker:
    <<: *app
    command: [worker, --grace, "300", --metrics-host, 0.0.0.0, --metrics-port, "9464"]
    environment: *environment
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as u; u.urlopen("http://127.0.0.1:9464/readyz", timeout=4)
      interval: 15s
      start_period: 30s
    # --grace, and time to hand the actors back.
    stop_grace_period: 330s
    deploy:
      replicas: 2

  console:
    <<: *app
    command: [console, --host, 0.0.0.0, --port, "8642"]
    environment:
      <<: *environment
      PERDURE_CONSOLE_TOKEN: ${PERDURE_CONSOLE_TOKEN:?make one with openssl rand -hex 32}
    ports: ["127.0.0.1:8642:8642"]

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:11.6.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?make one with openssl rand -hex 32}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  redis:
  postgres:
  prometheus:
  grafana:
