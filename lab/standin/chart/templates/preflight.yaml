{{- $check := .Values.preflight }}
{{- if $check.enabled }}
{{- $shared := dict "root" . "name" "cilium-pre-flight-check" "account" "cilium-pre-flight" "host" true "values" $check }}
{{- include "account" (dict "root" . "name" "cilium-pre-flight" "role" true) }}
{{- include "workload" (merge (dict "kind" "DaemonSet" "containers" (dict "cilium-pre-flight-check" $check.image)
  "selector" (dict "k8s-app" "cilium-pre-flight-check" "kubernetes.io/cluster-service" "true")) $shared) }}
{{- if $check.validateCNPs }}
{{- include "workload" (merge (dict "kind" "Deployment" "containers" (dict "cnp-validator" $check.image)
  "selector" (dict "k8s-app" "cilium-pre-flight-check-deployment" "kubernetes.io/cluster-service" "true")) $shared) }}
{{- end }}
{{- end }}
