{{- range $role := list "prefill" "decode" }}
{{- $name := printf "%s-%s" (include "baton.name" $) $role }}
{{- $pool := get $.Values $role }}
{{- $settings := get (include "baton.settings" $ | fromYaml) $role }}
{{- range $key := list "ep" "nodes" }}
{{- if mod $settings.tp (get $settings $key) }}
{{- fail (printf "settings.%s.%s must divide the %v ranks of settings.%s.tp" $role $key $settings.tp $role) }}
{{- end }}
{{- end }}
{{- if eq (int $settings.nodes) 1 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  {{- if not $pool.maxReplicas }}{{/* or an upgrade would undo what the autoscaler has done */}}
  replicas: {{ $pool.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $pool.startupSeconds 600 }}
  strategy:
    # A pool of several needs no spare GPU. A lone worker waits for its replacement.
    rollingUpdate: {maxSurge: 1, maxUnavailable: {{ ternary 1 0 (gt (int $pool.replicas) 1) }}}
  selector:
    matchLabels:
      {{- include "baton.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
  template: {{- include "baton.workerPod" (dict "root" $ "role" $role) | nindent 4 }}
{{- else }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # no pod of a worker is ready until all have found its first here
  selector:
    {{- include "baton.selector" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
{{- range $number := until (int $pool.replicas) }}
{{- $worker := printf "%s-%d" $role $number }}
{{- /* A StatefulSet's name and an 11-character suffix must fit in a label. */}}
{{- $set := printf "%s-%s" (include "baton.name" $ | trunc 40 | trimSuffix "-") $worker }}
{{- $firstNode := printf "%s-0.%s.%s.svc" $set $name $.Release.Namespace }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $set }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  replicas: {{ $settings.nodes }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  # A rolling update would stop every worker of the pool at once, and join new ranks to old ones.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      {{- include "baton.selector" $ | nindent 6 }}
      baton/worker: {{ $worker }}
  template: {{- include "baton.workerPod" (dict "root" $ "role" $role "worker" $worker "firstNode" $firstNode) | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
