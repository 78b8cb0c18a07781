{{- with .Values.secrets }}
{{- if not .existing }}
{{- if not (or .apiKeys $.Values.allowInsecure) }}
{{- fail "set secrets.existing or secrets.apiKeys, or allowInsecure to do without API keys" }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "baton.name" $ }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
data:
  cluster-secret: {{ required "set secrets.existing or secrets.clusterSecret" .clusterSecret | b64enc | quote }}
  {{- with .apiKeys }}
  api-keys: {{ join "," . | b64enc | quote }}
  metrics-key: {{ first . | b64enc | quote }}
  {{- end }}
  {{- with .adminKeys }}
  admin-keys: {{ join "," . | b64enc | quote }}
  {{- end }}
{{- end }}
{{- end }}
