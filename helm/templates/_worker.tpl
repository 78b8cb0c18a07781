{{/* A worker's pod. It takes what _pod.tpl does, and with "worker" the host of that worker's pod 0, as "firstNode". */}}
{{- define "baton.workerPod" -}}
{{- $pool := get .root.Values .role }}
{{- $settings := get (include "baton.settings" .root | fromYaml) .role }}
{{- $devices := dict }}
{{- with $pool.gpuResource }}
{{- $_ := set $devices . (div $settings.tp $settings.nodes) }}
{{- end }}
{{- with $pool.rdmaResource }}
{{- $_ := set $devices . 1 }}
{{- end -}}
metadata: {{- include "baton.podMetadata" . | nindent 2 }}
spec:
  {{- include "baton.pod" . | nindent 2 }}
  containers:
    - {{- include "baton.container" . | nindent 6 }}
      args:
        # With `auto`, a worker that cannot use its GPU would serve on the CPU.
        - --set=model.device={{ ternary "cpu" "cuda" (empty $pool.gpuResource) }}
        {{- if .worker }}
        - --set={{ .role }}.node=$(POD_INDEX)
        - --set={{ .role }}.first_node={{ .firstNode }}
        {{- end }}
      {{- if and .worker $pool.hostNetwork }}
      ports:  # declared, so that two workers which meet at this port never share a node
        - {name: ranks, containerPort: {{ $settings.rank_port | default 7411 }}}
      {{- end }}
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
        {{- include "baton.mounts" .root | nindent 8 }}
        - {name: shared-memory, mountPath: /dev/shm}
        {{- if .root.Values.diskCache.volume }}
        - {name: kv, mountPath: /mnt/kv}
        {{- end }}
  volumes:
    {{- include "baton.volumes" .root | nindent 4 }}
    - name: shared-memory  # for NCCL and UCX: as large as the pod's memory, where a container's own is 64 MiB
      emptyDir: {medium: Memory}
    {{- with .root.Values.diskCache.volume }}
    - name: kv
      {{- toYaml . | nindent 6 }}
    {{- end }}
{{- end }}
