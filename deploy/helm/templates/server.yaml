{{- $role := .Values.server }}
{{- $mounts := dict "/data" "data" }}
{{- $volumes := list }}
{{- with $role.weightsClaim }}
{{- $_ := set $mounts "/weights" "weights" }}
{{- $volumes = list (dict "name" "weights" "persistentVolumeClaim" (dict "claimName" . "readOnly" true)) }}
{{- end }}
apiVersion: v1
kind: Service
{{ include "regatta.metadata" (list . "api") }}
spec:
  type: {{ $role.serviceType }}
  selector: {{- include "regatta.selector" (list . "server") | nindent 4 }}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: StatefulSet
{{ include "regatta.metadata" (list . "server") }}
spec:
  serviceName: {{ include "regatta.name" . }}-api
  replicas: 1
  # Otherwise an upgrade could not replace a pod that a wrong setting keeps from starting.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "regatta.selector" (list . "server") | nindent 6 }}
  {{- include "regatta.claim" $role.storage | nindent 2 }}
  template:
    {{- include "regatta.pod" (list . "server" $volumes) | nindent 4 }}
      containers:
        - name: api
          command: [regatta, api]
          {{- include "regatta.container" (list . $role ($role.api.collective | ternary "collective" "server") $mounts) | nindent 10 }}
          {{- include "regatta.env" (list . $role (dict "host" "0.0.0.0" "api_url" "http://127.0.0.1:8000" "published_api" (include "regatta.apiUrl" .))) | nindent 10 }}
          ports: [{name: http, containerPort: 8000}]
          resources: {{ toJson $role.api.resources }}
          # /health needs a loaded worker, and a worker loads through this API, so these ask for the status page.
          readinessProbe: {httpGet: {path: /, port: http}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 6}
          livenessProbe: {httpGet: {path: /, port: http}, timeoutSeconds: 10, failureThreshold: 12}
        - name: coordinator
          command: [regatta, coordinator]
          {{- /* The hub's cache shares the volume, so that a download goes on after a restart. */}}
          {{- include "regatta.container" (list . $role "server" (merge (dict "/cache" "data") $mounts)) | nindent 10 }}
          {{- include "regatta.env" (list . $role (dict "weights_dir" "/weights")) | nindent 10 }}
          resources: {{ toJson $role.coordinator.resources }}
          # The first start downloads the model, which may take hours.
          startupProbe:
            exec: {command: [python, -m, orchestrator.probe, coordinator]}
            timeoutSeconds: 30
            failureThreshold: 2160
          livenessProbe:
            exec: {command: [python, -m, orchestrator.probe, coordinator, alive]}
            periodSeconds: 60
            timeoutSeconds: 60
