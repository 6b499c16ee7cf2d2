{{- $config := include "smg.config" . | fromJson }}
{{- $secrets := include "smg.secrets" . | fromYaml }}
{{- $scheme := ternary "HTTPS" "HTTP" (hasKey $config "tls-cert-path") -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "smg.name" . }}
  labels: {{- include "smg.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {{- include "smg.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "smg.labels" . | nindent 8 }}
      annotations: {{ merge (dict "checksum/config" (toJson $config | sha256sum)) .Values.podAnnotations | toJson }}
    spec:
      serviceAccountName: {{ include "smg.name" . }}
      automountServiceAccountToken: {{ include "smg.discovers" . | default "false" }}
      enableServiceLinks: false # their variables could start with SMG_
      terminationGracePeriodSeconds: {{ addf (get $config "shutdown-delay-secs") (get $config "shutdown-grace-secs") 10 | int }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      containers:
        - name: gateway
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args: [--config=/etc/smg/config/smg.yaml, {{ printf "--host=%s" $config.host | quote }}] # the image's SMG_HOST wins over the file
          env: {{ toJson .Values.env }}
          resources: {{ toJson .Values.resources }}
          ports:
            {{- range $name, $port := include "smg.ports" . | fromYaml }}
            - {name: {{ $name }}, containerPort: {{ $port }}}
            {{- end }}
          startupProbe: # a tokenizer may have to be downloaded first
            httpGet: {path: /liveness, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /liveness, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readiness, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/smg/config}
            - {name: tmp, mountPath: /tmp}
            {{- range $folder, $_ := $secrets }}
            - {name: {{ $folder }}, mountPath: /etc/smg/{{ $folder }}}
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ include "smg.name" . }}}}
        - {name: tmp, emptyDir: {}}
        {{- range $folder, $name := $secrets }}
        - {name: {{ $folder }}, secret: {secretName: {{ quote $name }}}}
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
