{{/* A StatefulSet's name may have 52 characters, and the longest suffix takes 7. */}}
{{- define "regatta.name" -}}
{{- $name := contains "regatta" .Release.Name | ternary .Release.Name (printf "%s-regatta" .Release.Name) | replace "." "-" -}}
{{- gt (len $name) 45 | ternary (printf "%s-%s" (trunc 36 $name) (sha256sum $name | trunc 8)) $name -}}
{{- end }}

{{- define "regatta.secret" -}}
{{ .Values.existingSecret | default (include "regatta.name" .) }}
{{- end }}

{{- define "regatta.apiUrl" -}}
http://{{ include "regatta.name" . }}-api.{{ .Release.Namespace }}.svc:8000
{{- end }}

{{/* The helpers below take a list: the root, and then what their first lines name. */}}

{{- define "regatta.selector" -}}
{{- $ := first . }}{{ $component := last . -}}
app.kubernetes.io/name: regatta
app.kubernetes.io/instance: {{ $.Release.Name | quote }}
{{- with $component }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{- define "regatta.metadata" -}}
{{- $ := first . }}{{ $component := last . -}}
metadata:
  name: {{ list (include "regatta.name" $) $component | compact | join "-" }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "regatta.selector" . | nindent 4 }}
    app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
    app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{/* A pod's template, up to its containers. */}}
{{- define "regatta.pod" -}}
{{- $ := first . }}{{ $component := index . 1 }}{{ $volumes := index . 2 }}{{ $role := get $.Values $component -}}
metadata:
  labels:
    {{- merge (include "regatta.selector" (list $ $component) | fromYaml) ($role.podLabels | default dict) | toYaml | nindent 4 }}
  {{- with $role.podAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- /* A Service named regatta would set REGATTA_PORT to a URL. */}}
  enableServiceLinks: false
  automountServiceAccountToken: false
  {{- /* Process 1 is then the sandbox's, which collects orphans. A role as process 1 would miss an early SIGTERM. */}}
  shareProcessNamespace: true
  securityContext: {{ toJson $.Values.podSecurityContext }}
  imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
  {{- range $name, $value := pick $role "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
  {{ $name }}: {{ toJson $value }}
  {{- end }}
  volumes:
    - {name: scratch, emptyDir: {}}
    {{- range concat $volumes ($role.volumes | default list) }}
    - {{ toJson . }}
    {{- end }}
{{- end }}

{{/* What every container has. `mounts` maps a path to its volume. */}}
{{- define "regatta.container" -}}
{{- $ := first . }}{{ $role := index . 1 }}{{ $target := index . 2 }}{{ $mounts := index . 3 -}}
image: {{ printf "%s/regatta-%s:%s" $.Values.image.registry $target ($.Values.image.tag | default $.Chart.AppVersion) | trimPrefix "/" | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
securityContext: {{ toJson $.Values.securityContext }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: scratch, mountPath: /tmp}
  {{- range $path, $volume := $mounts }}
  - {name: {{ $volume }}, mountPath: {{ $path }}, readOnly: {{ eq $volume "weights" }}}
  {{- end }}
  {{- range $role.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* Helm reads a number as a float, and would print a large one with an exponent. JSON does not. */}}
{{- define "regatta.variables" -}}
{{- range $name, $value := . }}
{{- if not (kindIs "invalid" $value) }}
- {name: REGATTA_{{ upper $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | replace "$" "$$" | toJson }}}
{{- end }}
{{- end }}
{{- end }}

{{/* A role's variables: the secrets, `settings`, those of its own, and the user's `env`. */}}
{{- define "regatta.env" -}}
{{- $ := first . }}{{ $role := index . 1 }}{{ $own := index . 2 -}}
env:
  {{- /* Paddle writes in the home folder. */}}
  - {name: HOME, value: /tmp}
  {{- range list "REGATTA_REDIS_URL" "REGATTA_API_KEY" }}
  - {name: {{ . }}, valueFrom: {secretKeyRef: {name: {{ include "regatta.secret" $ | quote }}, key: {{ . }}}}}
  {{- end }}
  {{- $settings := deepCopy $.Values.settings }}
  {{- range $name, $value := $own }}{{ $_ := set $settings $name $value }}{{ end }}
  {{- include "regatta.variables" $settings | indent 2 }}
  {{- range $role.env }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "regatta.claim" -}}
volumeClaimTemplates:
  - metadata: {name: data}
    spec:
      accessModes: [ReadWriteOnce]
      resources: {requests: {storage: {{ .size | quote }}}}
      {{- with .storageClass }}
      storageClassName: {{ quote . }}
      {{- end }}
{{- end }}
