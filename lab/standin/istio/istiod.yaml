{{ include "workload" (dict "root" . "kind" "Deployment" "name" "istiod" "container" "discovery" "image" "pilot") }}
---
{{ include "service" (dict "root" . "name" "istiod" "type" "ClusterIP") }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: values, namespace: {{ .Release.Namespace }}}
data:
  merged-values: {{ toJson .Values | quote }}
