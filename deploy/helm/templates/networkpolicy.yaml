{{- if .Values.networkPolicy.enabled }}
{{- $fleet := list (dict "podSelector" (dict "matchLabels" (include "regatta.selector" (list . "") | fromYaml))) }}
{{- $clients := prepend .Values.networkPolicy.clients (dict "podSelector" (dict "matchLabels" (dict "regatta-client" .Release.Name))) }}
{{- $scaler := list }}
{{- if .Values.autoscaling.enabled }}
{{- $scaler = list (dict "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .Values.autoscaling.kedaNamespace))) }}
{{- end }}
{{- /*
Each role's rules, as the peers and their port. A role without a rule admits nobody. Clients reach any port of the
server's pod, because a trainer's process group connects back to ports that it chooses.
*/}}
{{- $rules := dict
  "redis" (list (dict "from" (concat $fleet $clients) "port" 6379))
  "server" (list (dict "from" (concat $fleet $scaler) "port" 8000) (dict "from" $clients))
  "flower" (list (dict "from" $clients "port" 5555))
  "worker" (list)
}}
{{- range $component, $admitted := $rules }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "regatta.metadata" (list $ $component) }}
spec:
  podSelector:
    matchLabels: {{- include "regatta.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  {{- with $admitted }}
  ingress:
    {{- range . }}
    - from: {{ toJson .from }}
      {{- with .port }}
      ports: [{port: {{ . }}}]
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
