{{- if .Values.autoscaling.enabled }}
{{- $scaling := .Values.autoscaling }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
{{ include "regatta.metadata" (list . "worker") }}
spec:
  secretTargetRef:
    - {parameter: token, name: {{ include "regatta.secret" . | quote }}, key: REGATTA_API_KEY}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "regatta.metadata" (list . "worker") }}
spec:
  scaleTargetRef:
    name: {{ include "regatta.name" . }}-worker
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ $scaling.scaleDownAfter }}
          policies: [{type: Percent, value: 25, periodSeconds: 60}]
  # The queue empties as soon as there are enough workers. The load then keeps them, since the larger answer wins.
  triggers:
    {{- range $metric, $target := dict "regatta_queued_rollouts" $scaling.queuedPerWorker "regatta_worker_load" $scaling.targetLoad }}
    - type: metrics-api
      metricType: AverageValue
      authenticationRef:
        name: {{ include "regatta.name" $ }}-worker
      metadata:
        url: {{ include "regatta.apiUrl" $ }}/metrics
        format: prometheus
        valueLocation: {{ $metric }}
        targetValue: {{ toJson $target | quote }}
        authMode: bearer
    {{- end }}
{{- end }}
