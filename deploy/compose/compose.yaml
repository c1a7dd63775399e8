# All of Tenure on one host. docs/deploying.md says how to start it.
name: tenure

x-database: &database
  TENURE_DATABASE_URL: postgresql://tenure@postgres:5432/tenure
  PGPASSWORD: &password ${POSTGRES_PASSWORD:?choose one, and keep it in .env}

x-tracing: &tracing
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://jaeger:4317

x-with-keys: &with-keys
  <<: [*database, *tracing]
  ANTHROPIC_API_KEY:
  ANTHROPIC_BASE_URL:
  OPENAI_API_KEY:
  OPENAI_BASE_URL:

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-tenure: &tenure
  <<: *confined
  build: {context: ../.., dockerfile: deploy/Dockerfile}

x-service: &service
  <<: *tenure
  restart: unless-stopped
  environment:
    <<: [*database, *tracing]
  volumes:
    - &config ./config.toml:/var/lib/tenure/config.toml:ro
  depends_on:
    migrate: &migrated {condition: service_completed_successfully}

x-runner: &runner
  <<: *service
  environment: *with-keys
  volumes: [*config, "workspace:/workspace"]
  # Longer than runner.drain_s and the last commits.
  stop_grace_period: 30s
  # So these stop after the runners, which need them to hand their sessions over.
  depends_on:
    migrate: *migrated
    balancer: &started {condition: service_started}
    ownership: *started
    compaction: *started

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: tenure
      POSTGRES_PASSWORD: *password
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      # Over TCP: while the image sets up, a passing server answers on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tenure]
      interval: 2s
      retries: 30

  migrate:
    <<: *tenure
    command: [migrate]
    environment: *database
    depends_on:
      postgres: {condition: service_healthy}

  runner-1:
    <<: *runner
    command: >-
      serve runner --listen=0.0.0.0:7441 --advertise=runner-1 --root=/workspace
      --ownership=balancer:7442 --compaction=balancer:7442

  runner-2:
    <<: *runner
    command: >-
      serve runner --listen=0.0.0.0:7441 --advertise=runner-2 --root=/workspace
      --ownership=balancer:7442 --compaction=balancer:7442

  ownership:
    <<: *service
    command: serve ownership --ownership=0.0.0.0:7442

  sync:
    <<: *service
    command: serve sync --sync=0.0.0.0:7443

  compaction:
    <<: *service
    command: serve compaction --compaction=0.0.0.0:7444
    environment: *with-keys

  balancer:
    <<: *confined
    image: haproxy:2.6
    restart: unless-stopped
    # The image's own signal waits for streams, which never end.
    stop_signal: SIGTERM
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    ports: ["127.0.0.1:7441:7441"]

  jaeger:
    <<: *confined
    image: jaegertracing/jaeger:2.10.0
    restart: unless-stopped
    ports: ["127.0.0.1:16686:16686"]

volumes:
  postgres:
  workspace:
