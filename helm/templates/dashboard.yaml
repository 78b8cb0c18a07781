{{- if .Values.dashboard.enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "baton.name" . }}-dashboard
  labels: {{ merge (include "baton.labels" . | fromYaml) .Values.dashboard.labels | toJson }}
data:
  baton.json: {{ .Files.Get "dashboards/baton.json" | toJson }}
{{- end }}
