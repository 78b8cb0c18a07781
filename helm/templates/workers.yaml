{{- range $role := list "prefill" "decode" }}
{{- $own := dict "root" $ "role" $role }}
{{- $pool := get $.Values $role }}
{{- $settings := get (include "baton.settings" $ | fromYaml) $role }}
{{- $devices := dict }}
{{- range compact (list $pool.gpuResource $pool.rdmaResource) }}
{{- $_ := set $devices . 1 }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "baton.name" $ }}-{{ $role }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  replicas: {{ $pool.replicas }}
  progressDeadlineSeconds: {{ add $pool.startupSeconds 600 }}
  strategy:
    # A pool of several needs no spare GPU. A lone worker waits for its replacement.
    rollingUpdate: {maxSurge: 1, maxUnavailable: {{ ternary 1 0 (gt (int $pool.replicas) 1) }}}
  selector:
    matchLabels:
      {{- include "baton.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
  template:
    metadata: {{- include "baton.podMetadata" $own | nindent 6 }}
    spec:
      {{- include "baton.pod" $own | nindent 6 }}
      containers:
        - {{- include "baton.container" $own | nindent 10 }}
          # With `auto`, a worker that cannot use its GPU would serve on the CPU.
          args: [--set=model.device={{ ternary "cpu" "cuda" (empty $pool.gpuResource) }}]
          startupProbe:
            exec:
              command: [test, -f, {{ $settings.heartbeat_file }}]
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add $pool.startupSeconds 4) 5 }}
          {{- range $probe, $stalls := dict "readinessProbe" 1 "livenessProbe" 2 }}
          {{ $probe }}:
            exec:
              command:
                - sh
                - -c
                - find {{ $settings.heartbeat_file }} -newermt '{{ mul $stalls (ceil $settings.stall_s) }} seconds ago' | grep -q .
            timeoutSeconds: 5
          {{- end }}
          resources: {{ merge (dict "limits" $devices) (deepCopy $pool.resources) | toJson }}
          volumeMounts:
            {{- include "baton.mounts" $ | nindent 12 }}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        {{- include "baton.volumes" $ | nindent 8 }}
        - name: shared-memory
          emptyDir: {medium: Memory}
{{- end }}
