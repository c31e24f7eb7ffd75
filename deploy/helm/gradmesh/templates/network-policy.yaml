{{- if .Values.networkPolicy }}
{{- if .Values.workers.hostNetwork }}
{{- fail "No network policy protects ranks with workers.hostNetwork. Keep others from the nodes' ports with a firewall, and set networkPolicy=false." }}
{{- end }}
{{- $workers := include "gradmesh.labels" (list .Release "worker") }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-worker
spec:
  podSelector:
    matchLabels: {{- $workers | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- $workers | nindent 14 }}
    # Any pod may reach the metrics port, which requires a client certificate.
    - ports:
        - {port: metrics}
{{- end }}
