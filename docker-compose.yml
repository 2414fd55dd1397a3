# Kafka, ClickHouse, a worker, the dashboard and an example agent on one host. See docs/deployment.md.
#
#   docker compose up --build --wait
#   docker compose exec worker execproof query "SELECT policy_id, count() FROM violations GROUP BY 1"
name: execproof

x-execproof: &execproof
  build: .
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]

services:
  # On the first start it makes the passwords and keys, and gives each service only its own.
  setup:
    <<: *execproof
    command: [python, /deploy/first_start.py, /volumes, "kafka:9092", "clickhouse:8123"]
    volumes:
      - ./deploy:/deploy:ro
      - worker-home:/volumes/worker
      - agent-home:/volumes/agent
      - kafka-password:/volumes/kafka
      - clickhouse-password:/volumes/clickhouse

  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    depends_on:
      setup: {condition: service_completed_successfully}
    command:
      - bash
      - -ec
      - |
        /opt/kafka/bin/kafka-storage.sh format --ignore-formatted --config /deploy/kafka.properties \
          --cluster-id ZXhlY3Byb29mLWthZmthIQ \
          --add-scram "SCRAM-SHA-512=[name=execproof,password=$$(cat /secret/password)]" > /dev/null
        exec /opt/kafka/bin/kafka-server-start.sh /deploy/kafka.properties
    ports: ["127.0.0.1:19092:19092"]
    volumes:
      - ./deploy/kafka.properties:/deploy/kafka.properties:ro
      - kafka-password:/secret:ro
      - kafka-data:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "127.0.0.1:9094", --list]
      interval: 15s
      timeout: 15s
      start_period: 60s

  clickhouse:
    image: clickhouse/clickhouse-server:26.12
    restart: unless-stopped
    depends_on:
      setup: {condition: service_completed_successfully}
    environment:
      CLICKHOUSE_USER: execproof
      CLICKHOUSE_PASSWORD_FILE: /secret/password
      CLICKHOUSE_DEFAULT_ACCESS_MANAGEMENT: "1"
    ulimits:
      nofile: 262144
    ports: ["127.0.0.1:8123:8123"]
    volumes:
      - clickhouse-password:/secret:ro
      - clickhouse-data:/var/lib/clickhouse
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:8123/ping"]
      interval: 5s
      timeout: 5s
      start_period: 60s

  worker:
    <<: *execproof
    restart: unless-stopped
    depends_on:
      kafka: {condition: service_healthy}
      clickhouse: {condition: service_healthy}
    command: [execproof, worker, --listen, "127.0.0.1:9464"]
    stop_grace_period: 30s
    volumes:
      - worker-home:/data
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:9464/ready')"]
      interval: 5s
      timeout: 5s
      start_period: 60s

  # `docker compose logs dashboard` shows the link that signs you in.
  dashboard:
    <<: *execproof
    restart: unless-stopped
    depends_on:
      worker: {condition: service_healthy}
    command: [execproof, serve, --host, 0.0.0.0, --port, "8400", --url, "http://127.0.0.1:8400"]
    ports: ["127.0.0.1:8400:8400"]
    volumes:
      - worker-home:/data
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8400/health')"]
      interval: 5s
      timeout: 5s
      start_period: 60s

  agent:
    <<: *execproof
    restart: unless-stopped
    depends_on:
      kafka: {condition: service_healthy}
    command: [python, /deploy/agent.py, --every, "10"]
    volumes:
      - ./deploy:/deploy:ro
      - agent-home:/data
    healthcheck:
      test: [CMD, execproof, status]
      interval: 30s
      timeout: 20s

volumes:
  agent-home:
  worker-home:
  kafka-data:
  kafka-password:
  clickhouse-data:
  clickhouse-password:
