{{- $own := dict "root" . "role" "router" }}
{{- $router := (include "baton.settings" . | fromYaml).router }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.tlsSecret) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "baton.name" . }}-router
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.router.replicas }}
  minReadySeconds: 5  # one decode worker makes a router ready; the others need time to find it
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "baton.selector" . | nindent 6 }}
      app.kubernetes.io/component: router
  template:
    metadata: {{- include "baton.podMetadata" $own | nindent 6 }}
    spec:
      {{- include "baton.pod" $own | nindent 6 }}
      containers:
        - {{- include "baton.container" $own | nindent 10 }}
          args: [--set=policy.file=/mnt/policy/policy.yaml]
          ports:
            - {name: http, containerPort: {{ int $router.port }}}
            - {name: grpc, containerPort: {{ int $router.grpc_port }}}
            - {name: workers, containerPort: {{ int $router.worker_port }}}
          startupProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            failureThreshold: {{ div (add .Values.router.startupSeconds 4) 5 }}
          readinessProbe:
            httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          lifecycle:
            preStop:  # a draining router refuses new requests, so first let the Service stop sending them
              exec:
                command: [sleep, "5"]
          resources: {{ toJson .Values.router.resources }}
          volumeMounts:
            {{- include "baton.mounts" . | nindent 12 }}
            - {name: policy, mountPath: /mnt/policy, readOnly: true}  # whole, since a subPath never sees an edit
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /mnt/tls, readOnly: true}
            {{- end }}
      volumes:
        {{- include "baton.volumes" . | nindent 8 }}
        - name: policy
          configMap: {name: {{ include "baton.name" . }}-policy}
        {{- with .Values.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
