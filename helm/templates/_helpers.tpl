{{/* Short enough for every suffix to fit in a DNS label. */}}
{{- define "baton.name" -}}
{{ ternary .Release.Name (printf "%s-baton" .Release.Name) (contains "baton" .Release.Name) | trunc 53 | trimSuffix "-" }}
{{- end }}

{{- define "baton.selector" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "baton.labels" -}}
{{ include "baton.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "baton.secretName" -}}
{{ .Values.secrets.existing | default (include "baton.name" .) }}
{{- end }}

{{/* Baton's file of settings: the chart's defaults, under the user's, under what the manifests depend on. */}}
{{- define "baton.settings" -}}
{{- if not (or .Values.tlsSecret .Values.allowInsecure) }}
{{- fail "set tlsSecret to a kubernetes.io/tls Secret, or allowInsecure to do without TLS" }}
{{- end }}
{{- $hasOtherDevices := or .Values.prefill.rdmaResource .Values.decode.rdmaResource .Values.prefill.hostNetwork .Values.decode.hostNetwork }}
{{- $defaults := dict
  "router" (dict "host" "0.0.0.0" "worker_host" "0.0.0.0" "port" 8000 "grpc_port" 50051 "worker_port" 7410 "drain_s" 30)
  "transfer" (dict "interfaces" (ternary "all" "eth0" (not (empty $hasOtherDevices))))
  "prefill" (dict "stall_s" 120 "tp" 1 "ep" 1 "nodes" 1)
  "decode" (dict "stall_s" 120 "tp" 1 "ep" 1 "nodes" 1)
}}
{{- /* Not in a volume: a restarted container must not find the heartbeat of the one before it. */}}
{{- $heartbeat := "/var/tmp/baton-heartbeat" }}
{{- $fixed := dict
  "model" (dict "name" .Values.model.name)
  "router" (dict "addresses" (printf "%s-routers.%s.svc" (include "baton.name" .) .Release.Namespace))
  "security" (dict "allow_insecure" .Values.allowInsecure)
  "prefill" (dict "heartbeat_file" $heartbeat)
  "decode" (dict "heartbeat_file" $heartbeat)
}}
{{- if .Values.tlsSecret }}
{{- $_ := merge $fixed.security (dict "tls_cert" "/mnt/tls/tls.crt" "tls_key" "/mnt/tls/tls.key") }}
{{- end }}
{{- if .Values.diskCache.volume }}
{{- $_ := set $fixed "cache" (dict "disk_path" "/mnt/kv") }}
{{- end }}
{{- mergeOverwrite $defaults (deepCopy .Values.settings) $fixed | toYaml }}
{{- end }}
