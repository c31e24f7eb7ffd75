{{- $labels := include "gradmesh.labels" (list .Release "worker") }}
{{- $workers := .Values.workers }}
{{- $extraArgs := join " " $workers.extraArgs }}
{{- /* `helm upgrade --reuse-values` leaves out the defaults that an older chart did not have. */}}
{{- $metricsPort := $workers.metricsPort | default 7472 | int }}
{{- $env := $workers.env | default dict }}
{{- $isOnS3 := include "gradmesh.url" .Values }}
{{- $limits := dict "cpu" $workers.cpus "memory" $workers.memory }}
{{- if int $workers.gpus }}
{{- $_ := set $limits "nvidia.com/gpu" $workers.gpus }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-worker
spec:
  clusterIP: None
  selector: {{- $labels | nindent 4 }}
---
# A StatefulSet keeps the pods' names stable, which `gradmesh drain` and the alerts rely on.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-worker
spec:
  serviceName: {{ .Release.Name }}-worker
  replicas: {{ $workers.count }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      {{- with $workers.podAnnotations }}
      annotations:
        {{- range $name, $value := . }}
        {{ quote $name }}: {{ include "gradmesh.text" $value }}
        {{- end }}
      {{- end }}
    spec:
      {{- include "gradmesh.pod" . | nindent 6 }}
      {{- with $workers.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- if $workers.hostNetwork }}
      hostNetwork: true
      # The node's own resolver does not know the coordinator's service.
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      # After its drain, a worker needs up to 11 seconds to end its ranks and finish its last writes.
      terminationGracePeriodSeconds: {{ add $workers.drainSeconds 30 }}
      nodeSelector: {{ toJson $workers.nodeSelector }}
      tolerations: {{ toJson $workers.tolerations }}
      containers:
        - name: worker
          {{- if $workers.ipcLock }}
          {{- include "gradmesh.container" (list .Values "IPC_LOCK") | nindent 10 }}
          # A non-root user loses an added capability unless a program in the image passes it on.
          # The loader strips some variables from such a program, so `env` sets them again.
          command:
            - /usr/local/libexec/setpriv-ipc-lock
            - --inh-caps=+ipc_lock
            - --ambient-caps=+ipc_lock
            - env
            - LD_LIBRARY_PATH=/usr/local/nvidia/lib64
            {{- range $name, $value := pick $env "LD_LIBRARY_PATH" "LD_PRELOAD" "TMPDIR" }}
            - {{ $name }}=$({{ $name }})
            {{- end }}
            - tini
            - --
          {{- else }}
          {{- include "gradmesh.container" (list .Values) | nindent 10 }}
          {{- end }}
          args:
            - gradmesh-worker
            - --config=/etc/gradmesh/worker.toml
            - --coordinator={{ .Release.Name }}:7470
            - --drain-timeout={{ $workers.drainSeconds }}
            {{- if $isOnS3 }}
            - --cache=/var/cache/gradmesh/worker
            - --cache-limit={{ .Values.s3.cacheGigabytes | default 50 | int }}GB
            {{- end }}
            {{- if ne $metricsPort 7472 }}
            - --metrics-listen=0.0.0.0:{{ $metricsPort }}
            {{- end }}
            {{- if and $workers.hostNetwork (not (contains "--name" $extraArgs)) }}
            # The pod has its node's hostname, but drains and alerts go by the pod's name.
            - --name=$(POD_NAME)
            {{- end }}
            {{- if $workers.interface }}
            - {{ print "--interface=" $workers.interface | quote }}
            {{- else if and $workers.hostNetwork (not (contains "--interface" $extraArgs)) }}
            # A node's route to a service may start at an address that no other node can reach.
            - --interface=$(POD_IP)
            {{- end }}
            {{- range $workers.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- include "gradmesh.envFrom" .Values | nindent 10 }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- range $name, $value := $env }}
            {{- if kindIs "map" $value }}
            - {name: {{ quote $name }}, valueFrom: {{ toJson $value }}}
            {{- else if not (kindIs "invalid" $value) }}
            - {name: {{ quote $name }}, value: {{ include "gradmesh.text" $value }}}
            {{- end }}
            {{- end }}
          ports:
            # With hostNetwork, the scheduler gives this port to only one pod of a node.
            - {name: metrics, containerPort: {{ $metricsPort }}}
          # The worker tests its GPUs before it listens, so it can be slow to start.
          startupProbe: {tcpSocket: {port: metrics}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {tcpSocket: {port: metrics}, failureThreshold: 6}
          resources:
            limits: {{ merge $limits ($workers.extraResources | default dict) | toJson }}
          volumeMounts:
            {{- include "gradmesh.mounts" . | nindent 12 }}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- if $isOnS3 }}
            - {name: cache, mountPath: /var/cache/gradmesh}
            {{- end }}
      volumes:
        {{- include "gradmesh.volumes" (list .Values .Values.secrets.worker) | nindent 8 }}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ $workers.sharedMemory }}}
        {{- if $isOnS3 }}
        - {name: cache, emptyDir: {}}
        {{- end }}
