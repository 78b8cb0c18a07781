{{- $router := (include "baton.settings" . | fromYaml).router -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "baton.name" . }}
  labels:
    {{- include "baton.labels" . | nindent 4 }}
    app.kubernetes.io/component: api
spec:
  type: {{ .Values.router.serviceType }}
  selector:
    {{- include "baton.selector" . | nindent 4 }}
    app.kubernetes.io/component: router
  ports:
    - {name: http, port: {{ int $router.port }}, targetPort: http}
    - {name: grpc, port: {{ int $router.grpc_port }}, targetPort: grpc}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "baton.name" . }}-routers
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # a router is not ready until workers have found it here
  selector:
    {{- include "baton.selector" . | nindent 4 }}
    app.kubernetes.io/component: router
  ports:
    - {name: workers, port: {{ int $router.worker_port }}, targetPort: workers}
