{{/* Writes a component's labels. Takes a list of .Release and the component's name. */}}
{{- define "gradmesh.labels" -}}
app.kubernetes.io/name: gradmesh
app.kubernetes.io/instance: {{ (index . 0).Name }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "gradmesh.pod" -}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
automountServiceAccountToken: false
# Otherwise Kubernetes would set GRADMESH_* variables for a service named gradmesh-coordinator.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Writes a container's image and security context. Takes .Values and the capabilities to keep. */}}
{{- define "gradmesh.container" -}}
image: {{ (first .).image | quote }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
    {{- with rest . }}
    add: {{ toJson . }}
    {{- end }}
{{- end }}

{{/* Writes any value as a string. `quote` alone would write 8388608 as 8.388608e+06. */}}
{{- define "gradmesh.text" -}}
{{ ternary . (toJson .) (kindIs "string" .) | toJson }}
{{- end }}

{{/*
Writes the URL of the storage, or nothing if it is a volume. Takes .Values, which lack `s3` after
`helm upgrade --reuse-values` from an older chart.
*/}}
{{- define "gradmesh.url" -}}
{{- with (.s3).url }}
{{- if not (hasPrefix "s3://" .) }}
{{- fail (printf "s3.url is %q, but it must begin with s3://" .) }}
{{- end }}
{{- . }}
{{- end }}
{{- end }}

{{/* Writes the source of a container's AWS_* variables. Takes .Values. */}}
{{- define "gradmesh.envFrom" -}}
envFrom: [{{ with (.s3).secret }}{secretRef: {name: {{ quote . }}}}{{ end }}]
{{- end }}

{{- define "gradmesh.mounts" -}}
- {name: secrets, mountPath: /etc/gradmesh, readOnly: true}
{{- if not (include "gradmesh.url" .Values) }}
- {name: storage, mountPath: /storage}
{{- end }}
{{- if .Values.dataClaim }}
- {name: data, mountPath: /data, readOnly: true}
{{- end }}
{{- end }}

{{/* Writes a pod's volumes. Takes a list of .Values and the name of the pod's Secret. */}}
{{- define "gradmesh.volumes" -}}
- name: secrets
  secret: {secretName: {{ index . 1 | quote }}, defaultMode: 0440}
{{- if not (include "gradmesh.url" (index . 0)) }}
- name: storage
  persistentVolumeClaim: {claimName: {{ (index . 0).storageClaim | quote }}}
{{- end }}
{{- with (index . 0).dataClaim }}
- name: data
  persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
{{- end }}
{{- end }}
