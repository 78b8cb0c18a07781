{{- if .Values.disruptionBudget.enabled }}
{{- range $role := list "router" "prefill" "decode" }}
{{- $most := $.Values.disruptionBudget.maxUnavailable }}
{{- $spansNodes := gt (int (get (include "baton.settings" $ | fromYaml) $role).nodes) 1 }}
{{- /* Each evicted pod may stop another whole worker, so a share is taken of the workers, and allows that many pods. */}}
{{- if and $spansNodes (kindIs "string" $most) }}
{{- $most = div (add (mul (trimSuffix "%" $most | atoi) (get $.Values $role).replicas) 99) 100 }}
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "baton.name" $ }}-{{ $role }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ toJson $most }}
  {{- if $spansNodes }}
  unhealthyPodEvictionPolicy: AlwaysAllow  # the other pods of a stopped worker cost nothing more
  {{- end }}
  selector:
    matchLabels:
      {{- include "baton.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
{{- end }}
{{- end }}
