apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "baton.name" . }}-settings
  labels: {{- include "baton.labels" . | nindent 4 }}
data:
  settings.yaml: |
    {{- include "baton.settings" . | nindent 4 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "baton.name" . }}-policy
  labels: {{- include "baton.labels" . | nindent 4 }}
data:
  policy.yaml: |
    {{- dict "policy" .Values.policy | toYaml | nindent 4 }}
