# Copy this file and alerts.yml into the folder `prometheus` that `gradmesh init` has made, beside
# the certificate. Replace coordinator.example, twice, with a name that `init` was given as --host.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: gradmesh-coordinator
    scheme: https
    tls_config: &client
      ca_file: ca.pem
      cert_file: certificate.pem
      key_file: key.pem
    static_configs:
      - targets: ["coordinator.example:7471"]

  - job_name: gradmesh-worker
    scheme: https
    tls_config:
      <<: *client
      # All workers share one certificate, which has only this name.
      server_name: gradmesh-worker
    http_sd_configs:
      - url: https://coordinator.example:7471/targets
        refresh_interval: 15s
        tls_config: *client
