{{- range $role := list "prefill" "decode" }}
{{- $pool := get $.Values $role }}
{{- $settings := get (include "baton.settings" $ | fromYaml) $role }}
{{- with $pool.maxReplicas }}
{{- if gt (int $settings.nodes) 1 }}
{{- fail (printf "%s.maxReplicas needs workers of one pod, but settings.%s.nodes is %v" $role $role $settings.nodes) }}
{{- end }}
{{- if or (lt (int $pool.replicas) 1) (lt (int .) (int $pool.replicas)) }}
{{- fail (printf "%s.replicas must be from 1 to %s.maxReplicas" $role $role) }}
{{- end }}
{{- /* Routers count each attention-DP rank as a worker. */}}
{{- $caches := ternary $settings.tp 1 (eq (toString $settings.attention_dp) "true") }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "baton.name" $ }}-{{ $role }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "baton.name" $ }}-{{ $role }}}
  minReplicas: {{ $pool.replicas }}
  maxReplicas: {{ . }}
  metrics:
    - type: External
      external:
        metric:
          name: baton_demand_workers
          selector:
            matchLabels: {service: {{ include "baton.name" $ }}, role: {{ $role }}}
        target: {type: AverageValue, averageValue: {{ mul $caches $.Values.autoscaling.targetPercent 10 }}m}
  behavior:
    scaleUp:  # a backlog counts as demand, and grows while new workers load
      policies: [{type: Percent, value: 50, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: {{ $.Values.autoscaling.scaleDownSeconds }}
      policies: [{type: Pods, value: 1, periodSeconds: 60}]
{{- end }}
{{- end }}
