{{ include "workload" (dict "root" . "kind" "Deployment" "name" .Release.Name "container" "istio-proxy" "image" "proxyv2") }}
---
{{ include "service" (dict "root" . "name" .Release.Name "type" "LoadBalancer") }}
