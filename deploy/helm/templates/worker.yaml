{{- $role := .Values.worker }}
{{- $own := dict "api_url" (include "regatta.apiUrl" .) "logprobs_mode" nil }}
{{- $resources := deepCopy $role.resources }}
{{- if $role.gpu }}
{{- $_ := set $own "device" (.Values.settings.device | default "gpu") }}
{{- $gpus := dict $role.gpuResource (.Values.settings.tensor_parallel_size | default 1 | int) }}
{{- $resources = merge $resources (dict "limits" $gpus) }}
{{- end }}
{{- $shared := dict "name" "shm" "emptyDir" (dict "medium" "Memory" "sizeLimit" $role.sharedMemory) }}
{{- $volumes := list (dict "name" "data" "emptyDir" dict) (dict "name" "cache" "emptyDir" dict) $shared }}
{{- $mounts := dict "/data" "data" "/cache" "cache" "/dev/shm" "shm" }}
apiVersion: apps/v1
kind: Deployment
{{ include "regatta.metadata" (list . "worker") }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ $role.replicas }}
  {{- end }}
  # A new worker may need the GPUs of the one that it replaces.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 25%}
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {{- include "regatta.selector" (list . "worker") | nindent 6 }}
  template:
    {{- include "regatta.pod" (list . "worker" $volumes) | nindent 4 }}
      # SIGTERM makes a worker hand its rollouts back at once, so it needs no time to drain.
      terminationGracePeriodSeconds: 30
      containers:
        - name: worker
          command: [regatta, worker]
          {{- include "regatta.container" (list . $role ($role.gpu | ternary "gpu-worker" "worker") $mounts) | nindent 10 }}
          {{- include "regatta.env" (list . $role $own) | nindent 10 }}
          resources: {{ toJson $resources }}
          startupProbe:
            exec: {command: [python, -m, orchestrator.probe, worker]}
            timeoutSeconds: 30
            failureThreshold: 2160
          readinessProbe:
            exec: {command: [python, -m, orchestrator.probe, worker]}
            periodSeconds: 60
            timeoutSeconds: 60
          livenessProbe:
            exec: {command: [python, -m, orchestrator.probe, worker, alive]}
            periodSeconds: 60
            timeoutSeconds: 60
