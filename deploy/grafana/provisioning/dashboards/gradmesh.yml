apiVersion: 1
providers:
  - name: gradmesh
    folder: gradmesh
    type: file
    options:
      path: /etc/grafana/dashboards/gradmesh
