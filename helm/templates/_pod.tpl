{{/* What the pods of routers and workers share. Each takes (dict "root" $ "role" ROLE), and for a worker of
several pods also its name, as "worker". */}}

{{- define "baton.podMetadata" -}}
labels:
  {{- include "baton.labels" .root | nindent 2 }}
  app.kubernetes.io/component: {{ .role }}
  {{- with .worker }}
  baton/worker: {{ . }}
  {{- end }}
annotations:
  checksum/settings: {{ include "baton.settings" .root | sha256sum | quote }}
  checksum/secrets: {{ toJson .root.Values.secrets | sha256sum | quote }}
  {{- with (get .root.Values .role).networks }}
  k8s.v1.cni.cncf.io/networks: {{ join "," . | quote }}
  {{- end }}
  {{- with (get .root.Values .role).podAnnotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "baton.pod" -}}
{{- $pool := get .root.Values .role -}}
{{- $settings := include "baton.settings" .root | fromYaml -}}
terminationGracePeriodSeconds: {{ add (ceil $settings.router.drain_s) 15 }}
automountServiceAccountToken: false
enableServiceLinks: false
{{- if $pool.hostNetwork }}
hostNetwork: true
dnsPolicy: ClusterFirstWithHostNet
{{- end }}
securityContext:
  runAsNonRoot: {{ not $pool.runAsRoot }}
  runAsUser: {{ if $pool.runAsRoot }}0{{ else }}1000{{ end }}
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson .root.Values.image.pullSecrets }}
nodeSelector: {{ toJson $pool.nodeSelector }}
tolerations: {{ toJson $pool.tolerations }}
affinity: {{ toJson $pool.affinity }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "baton.selector" .root | nindent 8 }}
        app.kubernetes.io/component: {{ .role }}
{{- end }}

{{- define "baton.container" -}}
{{- $values := .root.Values -}}
{{- $pool := get $values .role -}}
name: {{ .role }}
image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
command: [baton, {{ .role }}, --config=/mnt/settings/settings.yaml]
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
    {{- if $pool.runAsRoot }}{{/* Kubernetes gives added capabilities to no other user. */}}
    add: [IPC_LOCK]
    {{- end }}
env:
  - {name: HF_HOME, value: /mnt/cache/hub}
  - {name: TRITON_CACHE_DIR, value: /mnt/cache/triton}
  - name: BATON_CLUSTER_SECRET
    valueFrom:
      secretKeyRef: {name: {{ include "baton.secretName" .root | quote }}, key: cluster-secret}
  {{- if eq .role "router" }}
  - name: BATON_API_KEYS
    valueFrom:
      secretKeyRef: {name: {{ include "baton.secretName" .root | quote }}, key: api-keys, optional: {{ $values.allowInsecure }}}
  - name: BATON_ADMIN_KEYS
    valueFrom:
      secretKeyRef: {name: {{ include "baton.secretName" .root | quote }}, key: admin-keys, optional: true}
  {{- end }}
  {{- if .worker }}
  - name: POD_INDEX
    valueFrom:
      fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
  {{- end }}
  {{- with $values.model.hubTokenSecret }}
  - name: HF_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ quote . }}, key: token}
  {{- end }}
  {{- with $pool.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* These two take the root. */}}

{{- define "baton.mounts" -}}
- {name: settings, mountPath: /mnt/settings, readOnly: true}
- {name: cache, mountPath: /mnt/cache}
{{- if .Values.model.volume }}
- {name: models, mountPath: /mnt/models, readOnly: true}
{{- end }}
{{- end }}

{{- define "baton.volumes" -}}
- name: settings
  configMap: {name: {{ include "baton.name" . }}-settings}
- name: cache
  {{- .Values.model.cacheVolume | default (dict "emptyDir" dict) | toYaml | nindent 2 }}
{{- with .Values.model.volume }}
- name: models
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
