{{- if .Values.monitoring.operator }}
{{- $secret := .Values.secrets.prometheus | quote }}
{{- range $component, $certifiedName := dict "coordinator" .Release.Name "worker" "gradmesh-worker" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
  labels: {{ toJson $.Values.monitoring.labels }}
spec:
  selector:
    matchLabels: {{- include "gradmesh.labels" (list $.Release $component) | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      scheme: https
      tlsConfig:
        serverName: {{ $certifiedName }}
        ca: {secret: {name: {{ $secret }}, key: ca.pem}}
        cert: {secret: {name: {{ $secret }}, key: certificate.pem}}
        keySecret: {name: {{ $secret }}, key: key.pem}
      # The alerts and the dashboards select by these labels.
      relabelings:
        - {targetLabel: job, replacement: gradmesh-{{ $component }}}
        {{- if eq $component "worker" }}
        - {targetLabel: worker, sourceLabels: [__meta_kubernetes_pod_name]}
        - {targetLabel: host, sourceLabels: [__meta_kubernetes_pod_node_name]}
        {{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.monitoring.labels }}
spec: {{- .Files.Get "alerts.yml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboards
  labels: {grafana_dashboard: "1"}
data: {{- (.Files.Glob "dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
