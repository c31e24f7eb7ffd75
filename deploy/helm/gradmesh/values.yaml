# Built from deploy/docker/Dockerfile.
image: gradmesh:0.1.0
imagePullSecrets: []

# The claims that every pod mounts. Both must be ReadWriteMany.
storageClaim: gradmesh-storage
# Optional, and read-only at /data, where jobs may read.
dataClaim: ""

# The folders of `gradmesh init`, each as a Secret.
secrets:
  coordinator: gradmesh-coordinator
  worker: gradmesh-worker
  prometheus: gradmesh-prometheus

coordinator:
  # For the database and the accounts.
  volume: {size: 10Gi, storageClass: ""}
  serviceType: ClusterIP
  resources:
    requests: {cpu: 1, memory: 1Gi}
  extraArgs: []

workers:
  count: 2
  # A worker has a slot for each GPU; or with none, for each core of its limit.
  gpus: 1
  cpus: 8
  memory: 32Gi
  sharedMemory: 4Gi
  # What jobs get to save a checkpoint when a pod is stopped.
  drainSeconds: 120
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  extraArgs: []

# The traffic of ranks is not encrypted, so only other workers may reach them.
networkPolicy: true

monitoring:
  # PodMonitors and alerts, for the Prometheus operator.
  operator: false
  # By which it selects them, such as {release: kube-prometheus-stack}.
  labels: {}
  # A ConfigMap, for Grafana's sidecar. The dashboards ask for a data source with the uid gradmesh.
  dashboards: false
