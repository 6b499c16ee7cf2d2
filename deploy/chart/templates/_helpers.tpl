{{- define "smg.name" -}}
{{ ternary .Release.Name (printf "%s-smg" .Release.Name) (contains "smg" .Release.Name) }}
{{- end }}

{{- define "smg.labels" -}}
app.kubernetes.io/name: smg
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "smg.discovers" -}}
{{ if or .Values.discovery.selector .Values.discovery.prefillSelector .Values.discovery.decodeSelector }}true{{ end }}
{{- end }}

{{/* Each Secret's folder under /etc/smg, with the Secret's name. */}}
{{- define "smg.secrets" -}}
{{- range $kind, $name := .Values.secrets }}{{ if $name }}
{{ kebabcase $kind }}: {{ $name | quote }}
{{- end }}{{ end }}
{{- end }}

{{- define "smg.config" -}}
{{- $config := merge (deepCopy .Values.config) (dict "host" "0.0.0.0") }}
{{- range $key, $_ := $config }}
  {{- if contains "_" $key }}{{ fail (printf "config.%s: write keys with dashes" $key) }}{{ end }}
  {{- if hasSuffix "-key" $key }}{{ fail (printf "config.%s: keep keys in a Secret, named under `secrets` or `env`" $key) }}{{ end }}
{{- end }}
{{- if include "smg.discovers" . }}{{ with .Values.discovery }}
  {{- $_ := set $config "service-discovery" true }}
  {{- $_ := set $config "service-discovery-port" .port }}
  {{- if not .allNamespaces }}{{ $_ := set $config "service-discovery-namespace" (.namespace | default $.Release.Namespace) }}{{ end }}
  {{- $_ := merge $config (dict "selector" .selector "prefill-selector" .prefillSelector "decode-selector" .decodeSelector) }}
  {{- if or .prefillSelector .decodeSelector }}{{ $_ := set $config "pd-disaggregation" true }}{{ end }}
{{- end }}{{ end }}
{{- if .Values.secrets.apiKeys }}{{ $_ := set $config "api-key-file" "/etc/smg/api-keys/keys" }}{{ end }}
{{- if .Values.secrets.adminKeys }}{{ $_ := set $config "admin-key-file" "/etc/smg/admin-keys/keys" }}{{ end }}
{{- if .Values.secrets.tls }}
  {{- $_ := merge $config (dict "tls-cert-path" "/etc/smg/tls/tls.crt" "tls-key-path" "/etc/smg/tls/tls.key") }}
{{- end }}
{{- toPrettyJson $config }}
{{- end }}

{{/* Each open port's name, with its number. */}}
{{- define "smg.ports" -}}
{{- range $name, $key := dict "http" "port" "grpc" "grpc-port" "metrics" "prometheus-port" }}
{{- with get $.Values.config $key }}
{{ $name }}: {{ int . }}
{{- end }}{{ end }}
{{- end }}
