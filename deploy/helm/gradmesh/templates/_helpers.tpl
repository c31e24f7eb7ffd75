{{/* Writes a component's labels. Takes a list of .Release and the component's name. */}}
{{- define "gradmesh.labels" -}}
app.kubernetes.io/name: gradmesh
app.kubernetes.io/instance: {{ (index . 0).Name }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "gradmesh.pod" -}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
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

{{- define "gradmesh.mounts" -}}
- {name: secrets, mountPath: /etc/gradmesh, readOnly: true}
- {name: storage, mountPath: /storage}
{{- if .Values.dataClaim }}
- {name: data, mountPath: /data, readOnly: true}
{{- end }}
{{- end }}

{{/* Writes a pod's volumes. Takes a list of .Values and the name of the pod's Secret. */}}
{{- define "gradmesh.volumes" -}}
- name: secrets
  secret: {secretName: {{ index . 1 | quote }}, defaultMode: 0440}
- name: storage
  persistentVolumeClaim: {claimName: {{ (index . 0).storageClaim | quote }}}
{{- with (index . 0).dataClaim }}
- name: data
  persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
{{- end }}
{{- end }}
