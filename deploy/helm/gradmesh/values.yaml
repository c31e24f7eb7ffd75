# Build this image from deploy/docker/Dockerfile.
image: gradmesh:0.2.0
imagePullSecrets: []

# Every pod mounts these two PersistentVolumeClaims, so both must be ReadWriteMany. The first holds
# the jobs' checkpoints and models, unless s3.url is set.
storageClaim: gradmesh-storage
# This optional claim is mounted read-only at /data, from which jobs may read.
dataClaim: ""

# With a URL such as s3://bucket/gradmesh, the storage is an object store, and pods share no volume.
s3:
  url: ""
  # Every pod gets this Secret's keys as variables: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY,
  # AWS_REGION and, for a store other than Amazon's, AWS_ENDPOINT_URL.
  secret: ""
  # Jobs may read under these URLs, such as [s3://bucket/data].
  dataUrls: []
  # Each worker keeps this many gigabytes of prepared data on its node's disk.
  cacheGigabytes: 50

# The pods run as this service account, for example to get credentials for S3 from a cloud role.
serviceAccountName: ""

# Each of these Secrets holds the folder of the same name that `gradmesh init` writes.
secrets:
  coordinator: gradmesh-coordinator
  worker: gradmesh-worker
  prometheus: gradmesh-prometheus

coordinator:
  # This volume holds the coordinator's database and the accounts. With S3, it also has the logs
  # that are still growing.
  volume: {size: 10Gi, storageClass: ""}
  serviceType: ClusterIP
  resources:
    requests: {cpu: 1, memory: 1Gi}
  extraArgs: []

workers:
  count: 2
  # Give a worker all the GPUs of a node, since ranks in different pods cannot use NVLink. A worker
  # has one slot, which runs one rank, for each GPU, or without GPUs for each core.
  gpus: 8
  # The ranks of a worker share its cores and its memory.
  cpus: 8
  memory: 32Gi
  sharedMemory: 4Gi
  # Jobs get this many seconds to save a checkpoint when a pod is stopped.
  drainSeconds: 120
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  extraArgs: []
  # Each worker also requests these resources, such as {rdma/hca_shared_devices_a: 1}. Without an
  # RDMA device, NCCL uses TCP between workers.
  extraResources: {}
  # IPC_LOCK lets ranks pin more memory than the node's limit, which RDMA needs.
  ipcLock: false
  # Ranks inherit these variables, such as {NCCL_NET: IB}. A value may also be a source, such as
  # {secretKeyRef: {name: NAME, key: KEY}}.
  env: {}
  # The pods get these annotations, such as {k8s.v1.cni.cncf.io/networks: roce} for Multus.
  podAnnotations: {}
  # Some clusters give GPUs only to pods of a runtime class, such as nvidia.
  runtimeClassName: ""
  # With hostNetwork, each worker needs a node to itself, and networkPolicy must be false.
  hostNetwork: false
  # Ranks use this interface, such as net1 or ib0. By default they use the pod's own address.
  interface: ""
  # With hostNetwork, this port must be free on the nodes.
  metricsPort: 7472

# Traffic between ranks is not encrypted, so this policy lets only other workers reach them.
networkPolicy: true

monitoring:
  # This creates PodMonitors and alert rules for the Prometheus operator.
  operator: false
  # The operator selects those objects by these labels, such as {release: kube-prometheus-stack}.
  labels: {}
  # This creates a ConfigMap of dashboards for Grafana's sidecar. They need a data source with the
  # uid gradmesh.
  dashboards: false
