{{- if .Values.disruptionBudget.enabled }}
{{- range $role := list "router" "prefill" "decode" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "baton.name" $ }}-{{ $role }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ toJson $.Values.disruptionBudget.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "baton.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
{{- end }}
{{- end }}
