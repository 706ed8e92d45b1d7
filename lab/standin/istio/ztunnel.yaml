{{ include "workload" (dict "root" . "kind" "DaemonSet" "name" "ztunnel" "container" "istio-proxy" "image" "ztunnel") }}
