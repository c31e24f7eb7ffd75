{{- $labels := include "gradmesh.labels" (list .Release "coordinator") }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  type: {{ .Values.coordinator.serviceType }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: api, port: 7470, targetPort: api}
---
# Two coordinators must never run at once. A StatefulSet ensures that, and a Deployment does not.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-coordinator
spec:
  serviceName: {{ .Release.Name }}
  replicas: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "gradmesh.pod" . | nindent 6 }}
      initContainers:
        # The coordinator rewrites accounts.json, so the Secret only provides its initial contents.
        - name: accounts
          {{- include "gradmesh.container" (list .Values) | nindent 10 }}
          command:
            - sh
            - -c
            - test -s "$2" || install -m 600 "$1" "$2"
            - sh
            - /etc/gradmesh/accounts.json
            - /var/lib/gradmesh/accounts.json
          volumeMounts:
            - {name: secrets, mountPath: /etc/gradmesh, readOnly: true}
            - {name: state, mountPath: /var/lib/gradmesh}
      containers:
        - name: coordinator
          {{- include "gradmesh.container" (list .Values) | nindent 10 }}
          args:
            - gradmesh-coordinator
            - --config=/etc/gradmesh/coordinator.toml
            - {{ print "--storage=" (include "gradmesh.url" .Values | default "/storage") | quote }}
            - --database=/var/lib/gradmesh/coordinator.db
            - --accounts=/var/lib/gradmesh/accounts.json
            {{- if .Values.dataClaim }}
            - --allow-root=/data
            {{- end }}
            {{- range (.Values.s3).dataUrls }}
            - {{ print "--allow-root=" . | quote }}
            {{- end }}
            {{- range .Values.coordinator.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- include "gradmesh.envFrom" .Values | nindent 10 }}
          ports:
            - {name: api, containerPort: 7470}
            - {name: metrics, containerPort: 7471}
          # The kubelet's gRPC probes cannot use TLS.
          startupProbe: {tcpSocket: {port: api}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {tcpSocket: {port: api}}
          livenessProbe: {tcpSocket: {port: api}}
          resources: {{ toJson .Values.coordinator.resources }}
          volumeMounts:
            {{- include "gradmesh.mounts" . | nindent 12 }}
            - {name: state, mountPath: /var/lib/gradmesh}
      volumes:
        {{- include "gradmesh.volumes" (list .Values .Values.secrets.coordinator) | nindent 8 }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.coordinator.volume.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.coordinator.volume.size }}}
