{{- define "baton.workerPods" -}}
matchLabels: {{- include "baton.selector" . | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}
{{- end }}
{{- define "baton.fromWorkers" -}}
- podSelector: {{- include "baton.workerPods" . | nindent 4 }}
{{- if or .Values.prefill.hostNetwork .Values.decode.hostNetwork }}
{{- range .Values.networkPolicy.nodeCidrs }}
- ipBlock: {cidr: {{ quote . }}}
{{- else }}
{{- fail "workers on hostNetwork connect from their nodes' addresses: list those in networkPolicy.nodeCidrs" }}
{{- end }}
{{- end }}
{{- end }}
{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "baton.name" . }}-router
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "baton.selector" . | nindent 6 }}
      app.kubernetes.io/component: router
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}, {port: grpc}]
      from: {{ toJson .Values.networkPolicy.clients }}
    - ports: [{port: workers}]
      from: {{- include "baton.fromWorkers" . | nindent 8 }}
---
# NIXL, NCCL and gloo have no authentication, and listen on ports of their own choice. Only this keeps others out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "baton.name" . }}-workers
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  podSelector: {{- include "baton.workerPods" . | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{- include "baton.fromWorkers" . | nindent 8 }}
{{- end }}
