{{- if .Values.redis.enabled }}
{{- $role := .Values.redis }}
apiVersion: v1
kind: Service
{{ include "regatta.metadata" (list . "redis") }}
spec:
  selector: {{- include "regatta.selector" (list . "redis") | nindent 4 }}
  ports: [{name: redis, port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
{{ include "regatta.metadata" (list . "redis") }}
spec:
  serviceName: {{ include "regatta.name" . }}-redis
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "regatta.selector" (list . "redis") | nindent 6 }}
  {{- include "regatta.claim" $role.storage | nindent 2 }}
  template:
    {{- include "regatta.pod" (list . "redis" list) | nindent 4 }}
      containers:
        - name: redis
          {{- include "regatta.container" (list . $role "redis" (dict "/data" "data")) | nindent 10 }}
          env:
            {{- range list "REDIS_PASSWORD" "REDISCLI_AUTH" }}
            - {name: {{ . }}, valueFrom: {secretKeyRef: {name: {{ include "regatta.secret" $ | quote }}, key: REDIS_PASSWORD}}}
            {{- end }}
            {{- include "regatta.variables" (pick .Values.settings "redis_memory") | indent 12 }}
            {{- range $role.env }}
            - {{ toJson . }}
            {{- end }}
          ports: [{name: redis, containerPort: 6379}]
          resources: {{ toJson $role.resources }}
          readinessProbe:
            exec: {command: [sh, -c, "redis-cli ping | grep -qE 'PONG|MISCONF|BUSY'"]}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 12
          # It listens while it loads its file, so a long load does not fail this.
          livenessProbe: {tcpSocket: {port: redis}, failureThreshold: 6}
{{- end }}
