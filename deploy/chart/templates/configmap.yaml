apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "smg.name" . }}
  labels: {{- include "smg.labels" . | nindent 4 }}
data:
  smg.yaml: | {{- include "smg.config" . | nindent 4 }}
