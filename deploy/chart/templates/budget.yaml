apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "smg.name" . }}
  labels: {{- include "smg.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # a gateway with no workers must not block a node's drain
  selector:
    matchLabels: {{- include "smg.labels" . | nindent 6 }}
