{{- range $kind := list "Gateway" "VirtualService" }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ lower $kind }}s.networking.istio.io
  labels: {app.kubernetes.io/part-of: istio}
  annotations: {helm.sh/resource-policy: keep}
spec:
  group: networking.istio.io
  scope: Namespaced
  names: {kind: {{ $kind }}, plural: {{ lower $kind }}s}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: istio-reader-service-account, namespace: {{ .Values.global.istioNamespace }}}
