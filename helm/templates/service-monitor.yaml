{{- if .Values.serviceMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "baton.name" . }}
  labels: {{ merge (include "baton.labels" . | fromYaml) .Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels:
      {{- include "baton.selector" . | nindent 6 }}
      app.kubernetes.io/component: api
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if .Values.tlsSecret }}
      scheme: https
      tlsConfig: {{ toJson .Values.serviceMonitor.tlsConfig }}
      {{- end }}
      {{- if or .Values.secrets.existing .Values.secrets.apiKeys }}
      authorization:
        credentials: {name: {{ include "baton.secretName" . | quote }}, key: metrics-key}
      {{- end }}
{{- end }}
