# Built from deploy/docker/Dockerfile.
image: gradmesh:0.2.0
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
  # Give a worker all the GPUs of a node, since ranks in different pods cannot use NVLink.
  # A worker has a slot for each GPU; or with none, for each core of its limit.
  gpus: 8
  # The ranks of a worker share its cores and its memory.
  cpus: 8
  memory: 32Gi
  sharedMemory: 4Gi
  # What jobs get to save a checkpoint when a pod is stopped.
  drainSeconds: 120
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  extraArgs: []
  # A worker also asks for these, such as {rdma/hca_shared_devices_a: 1}. Without an RDMA device,
  # NCCL uses TCP between workers.
  extraResources: {}
  # IPC_LOCK lets ranks pin more memory than the node's limit, which RDMA needs.
  ipcLock: false
  # Ranks inherit these variables, such as {NCCL_NET: IB}. A value may also be a source, such as
  # {secretKeyRef: {name: NAME, key: KEY}}.
  env: {}
  # The pods get these, such as {k8s.v1.cni.cncf.io/networks: roce} for Multus.
  podAnnotations: {}
  # Some clusters give GPUs only to pods of a runtime class, such as nvidia.
  runtimeClassName: ""
  # On its node's network, a worker needs a node to itself, and networkPolicy must be false.
  hostNetwork: false
  # Ranks use this interface, such as net1 or ib0. By default they use the pod's own address.
  interface: ""
  # With hostNetwork, this port must be free on the nodes.
  metricsPort: 7472

# The traffic of ranks is not encrypted, so only other workers may reach them.
networkPolicy: true

monitoring:
  # PodMonitors and alerts, for the Prometheus operator.
  operator: false
  # By which it selects them, such as {release: kube-prometheus-stack}.
  labels: {}
  # A ConfigMap, for Grafana's sidecar. The dashboards ask for a data source with the uid gradmesh.
  dashboards: false
