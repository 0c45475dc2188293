services:
  web:
    build: web
    ports: ["${PORT:-8000}:8000"]
    env_file: web.env
    tmpfs: /tmp # or the health check would find the last boot's file
    depends_on:
      db: {condition: service_healthy}
      cache: {condition: service_healthy}
    healthcheck:
      test: [CMD, test, -e, /tmp/listening]
      interval: 10m
      timeout: 10m
      start_period: 20m
      start_interval: 5s
  db:
    image: servers
    user: postgres
    command: /usr/lib/postgresql/15/bin/postgres -D /etc/postgresql/15/main -c listen_addresses=* -c hba_file=/hba.conf -c ssl=off -k /tmp
    volumes: ["./hba.conf:/hba.conf:ro"]
    healthcheck:
      test: /usr/lib/postgresql/15/bin/pg_isready -h /tmp
      interval: 10m
      timeout: 10m
      start_period: 20m
      start_interval: 5s
  cache:
    image: servers
    command: redis-server --protected-mode no
    healthcheck:
      test: redis-cli ping
      interval: 10m
      timeout: 10m
      start_period: 20m
      start_interval: 5s
  once:
    image: servers
    command: "true"
