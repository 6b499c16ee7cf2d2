apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "smg.name" . }}
  labels: {{- include "smg.labels" . | nindent 4 }}
{{- if include "smg.discovers" . }}
{{- $everywhere := .Values.discovery.allNamespaces }}
{{- $kind := ternary "ClusterRole" "Role" $everywhere }}
{{- $name := printf "%s-%s" .Release.Namespace (include "smg.name" .) }}
{{- $metadata := dict "name" $name "labels" (include "smg.labels" . | fromYaml) }}
{{- if not $everywhere }}{{ $_ := set $metadata "namespace" (.Values.discovery.namespace | default .Release.Namespace) }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "smg.name" . }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
