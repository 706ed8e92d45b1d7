{{- $v := .Values }}
{{- if not $v.preflight.enabled }}
{{- $config := include "config" . }}
{{- include "configmap" (dict "root" . "name" "cilium-config" "data" $config) }}

{{- if $v.agent }}
{{- include "account" (dict "root" . "name" "cilium" "role" true) }}
{{- include "workload" (dict "root" . "kind" "DaemonSet" "name" "cilium" "app" "cilium-agent" "host" true
  "selector" (dict "k8s-app" "cilium") "values" $v "containers" (dict "cilium-agent" $v.image)
  "rollOut" $v.rollOutCiliumPods "checksum" (dict "cilium" $config)
  "secret" (and $v.encryption.enabled (eq $v.encryption.type "ipsec") $v.encryption.ipsec.secretName)) }}
{{- end }}

{{- if $v.operator.enabled }}
{{- include "account" (dict "root" . "name" "cilium-operator" "role" true) }}
{{- include "workload" (dict "root" . "kind" "Deployment" "name" "cilium-operator" "host" true
  "selector" (dict "io.cilium/app" "operator" "name" "cilium-operator")
  "values" $v.operator "containers" (dict "cilium-operator" $v.operator.image)
  "rollOut" $v.operator.rollOutPods "checksum" (dict "cilium" $config)) }}
{{- end }}

{{- if include "envoy" . }}
{{- $data := dict "bootstrap-config.json" (pick $v.envoy "connectTimeoutSeconds" | toJson) | toYaml }}
{{- include "configmap" (dict "root" . "name" "cilium-envoy-config" "data" $data) }}
{{- include "account" (dict "root" . "name" "cilium-envoy") }}
{{- include "workload" (dict "root" . "kind" "DaemonSet" "name" "cilium-envoy" "host" true
  "selector" (dict "k8s-app" "cilium-envoy") "labels" (dict "name" "cilium-envoy")
  "values" $v.envoy "containers" (dict "cilium-envoy" $v.envoy.image)
  "rollOut" $v.envoy.rollOutPods "checksum" (dict "cilium-envoy" $data)) }}
{{- end }}

{{- if or (semverCompare ">=1.17" .Chart.Version) $v.gatewayAPI.enabled }}
---
apiVersion: v1
kind: Namespace
metadata: {name: cilium-secrets, labels: {app.kubernetes.io/part-of: cilium}}
{{- end }}

{{- $create := toString $v.gatewayAPI.gatewayClass.create }}
{{- $served := .Capabilities.APIVersions.Has "gateway.networking.k8s.io/v1/GatewayClass" }}
{{- if and $v.gatewayAPI.enabled (or (eq $create "true") (and (eq $create "auto") $served)) }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: GatewayClass
metadata: {name: cilium}
spec: {controllerName: io.cilium/gateway-controller}
{{- end }}
{{- end }}
