apiVersion: 1
datasources:
  - name: Prometheus for gradmesh
    # The dashboards refer to the data source by this uid.
    uid: gradmesh
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      # This must equal Prometheus's scrape_interval. Grafana derives $__rate_interval from it.
      timeInterval: 15s
