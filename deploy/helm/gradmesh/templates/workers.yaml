{{- $labels := include "gradmesh.labels" (list .Release "worker") }}
{{- $workers := .Values.workers }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-worker
spec:
  clusterIP: None
  selector: {{- $labels | nindent 4 }}
---
# Its names last, as drains and alerts expect.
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
    spec:
      {{- include "gradmesh.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $workers.drainSeconds 30 }}
      nodeSelector: {{ toJson $workers.nodeSelector }}
      tolerations: {{ toJson $workers.tolerations }}
      containers:
        - name: worker
          {{- include "gradmesh.container" . | nindent 10 }}
          args:
            - gradmesh-worker
            - --config=/etc/gradmesh/worker.toml
            - --coordinator={{ .Release.Name }}:7470
            - --drain-timeout={{ $workers.drainSeconds }}
            {{- range $workers.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 7472}
          # It tries its GPUs before it listens.
          startupProbe: {tcpSocket: {port: metrics}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {tcpSocket: {port: metrics}, failureThreshold: 6}
          resources:
            limits:
              cpu: {{ $workers.cpus }}
              memory: {{ $workers.memory }}
              {{- if $workers.gpus }}
              nvidia.com/gpu: {{ $workers.gpus }}
              {{- end }}
          volumeMounts:
            {{- include "gradmesh.mounts" . | nindent 12 }}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        {{- include "gradmesh.volumes" (list .Values .Values.secrets.worker) | nindent 8 }}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ $workers.sharedMemory }}}
