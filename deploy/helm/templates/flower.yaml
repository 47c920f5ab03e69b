{{- if .Values.flower.enabled }}
{{- $role := .Values.flower }}
apiVersion: v1
kind: Service
{{ include "regatta.metadata" (list . "flower") }}
spec:
  # With an address, a Service named regatta-flower would set REGATTA_FLOWER_PORT to a URL in the user's own pods.
  clusterIP: None
  selector: {{- include "regatta.selector" (list . "flower") | nindent 4 }}
  ports: [{name: http, port: 5555}]
---
apiVersion: apps/v1
kind: Deployment
{{ include "regatta.metadata" (list . "flower") }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- include "regatta.selector" (list . "flower") | nindent 6 }}
  template:
    {{- include "regatta.pod" (list . "flower" list) | nindent 4 }}
      containers:
        - name: flower
          command: [regatta, flower]
          {{- include "regatta.container" (list . $role "server" dict) | nindent 10 }}
          {{- include "regatta.env" (list . $role (dict "host" "0.0.0.0" "data_dir" "/tmp/unused")) | nindent 10 }}
          ports: [{name: http, containerPort: 5555}]
          resources: {{ toJson $role.resources }}
          readinessProbe: {httpGet: {path: /healthcheck, port: http}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthcheck, port: http}, timeoutSeconds: 10, failureThreshold: 12}
{{- end }}
