{{- if .Values.networkPolicy }}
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
    # Metrics ask for a client's certificate.
    - ports:
        - {port: metrics}
{{- end }}
