# A cluster on one host, with Prometheus and Grafana. See docs/deploy/docker.md.
name: gradmesh

x-gradmesh: &gradmesh
  image: gradmesh:0.2.0
x-daemon: &daemon
  restart: unless-stopped
  depends_on:
    init: {condition: service_completed_successfully}
# This optional file has the AWS_* settings for s3:// URLs.
x-aws: &aws
  env_file: [{path: aws.env, required: false}]

services:
  init:
    <<: *gradmesh
    command:
      - sh
      - -c
      # prometheus.yml scrapes coordinator.example, so the certificate includes that name.
      - >-
        test -e /secrets/ca.key ||
        gradmesh init /secrets --host coordinator.example --host localhost
        --storage ${GRADMESH_STORAGE:-/storage}
    # Only this service sees the CA's key and the administrator's token.
    volumes: ["secrets:/secrets", "storage:/storage"]

  coordinator:
    <<: [*gradmesh, *daemon, *aws]
    command: [gradmesh-coordinator, --config=/secrets/coordinator/coordinator.toml]
    volumes:
      # This volume is writable, because the coordinator rewrites accounts.json.
      - type: volume
        source: secrets
        target: /secrets/coordinator
        volume: {subpath: coordinator, nocopy: true}
      - storage:/storage
    ports: ["127.0.0.1:7470:7470"]
    networks:
      default: {aliases: [coordinator.example]}

  worker:
    <<: [*gradmesh, *daemon, *aws]
    command: [gradmesh-worker, --config=/secrets/worker/worker.toml]
    volumes:
      - type: volume
        source: secrets
        target: /secrets/worker
        read_only: true
        volume: {subpath: worker, nocopy: true}
      - storage:/storage
    # This also stops the worker first, while the coordinator can still commit checkpoints.
    depends_on: [coordinator]
    stop_grace_period: 90s
    shm_size: 4gb
    # NCCL pins more memory than Docker allows by default.
    ulimits: {memlock: -1}
    # Uncomment this line for the CUDA image:
    # gpus: all

  prometheus:
    <<: *daemon
    image: prom/prometheus:v3.5.0
    # Only this user may read the key of the client certificate.
    user: "1000:65534"
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes:
      - type: volume
        source: secrets
        target: /etc/prometheus
        volume: {subpath: prometheus, nocopy: true}
      - ../prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:3000:3000"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    # Grafana shares Prometheus's network, because its data source is 127.0.0.1:9090.
    network_mode: service:prometheus
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards/gradmesh:ro
      - grafana:/var/lib/grafana

volumes: {secrets: {}, storage: {}, prometheus: {}, grafana: {}}
