{{ include "workload" (dict "root" . "kind" "DaemonSet" "name" "istio-cni-node" "container" "install-cni" "image" "install-cni") }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: istio-cni-config, namespace: {{ .Release.Namespace }}}
data:
  AMBIENT_ENABLED: {{ eq .Values.profile "ambient" | quote }}
