apiVersion: v1
kind: Service
metadata:
  name: {{ include "smg.name" . }}
  labels: {{- include "smg.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "smg.labels" . | nindent 4 }}
  ports: # not the metrics' port, which asks for no key
    {{- range $name, $port := omit (include "smg.ports" . | fromYaml) "metrics" }}
    - {name: {{ $name }}, port: {{ $port }}, targetPort: {{ $name }}}
    {{- end }}
