{{- if not .Values.existingSecret }}
{{- if not .Values.redis.enabled }}
{{- fail "without redis.enabled, set existingSecret to a Secret that has REGATTA_REDIS_URL and REGATTA_API_KEY" }}
{{- end }}
{{- $name := include "regatta.name" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $key := get $kept "REGATTA_API_KEY" | b64dec | default (randAlphaNum 48) }}
{{- $password := get $kept "REDIS_PASSWORD" | b64dec | default (randAlphaNum 48) }}
# A trainer's pod takes all of this with `envFrom`.
apiVersion: v1
kind: Secret
{{ include "regatta.metadata" (list . "") }}
data:
  REDIS_PASSWORD: {{ b64enc $password }}
  REGATTA_API_KEY: {{ b64enc $key }}
  REGATTA_API_URL: {{ include "regatta.apiUrl" . | b64enc }}
  REGATTA_REDIS_URL: {{ printf "redis://:%s@%s-redis.%s.svc:6379/0" $password $name .Release.Namespace | b64enc }}
{{- end }}
