{{- $hubble := .Values.hubble }}
{{- if and $hubble.enabled (not .Values.preflight.enabled) }}

{{- if $hubble.tls.enabled }}
{{- $secrets := dict "cilium-ca" "ca" "hubble-server-certs" "tls" }}
{{- if $hubble.relay.enabled }}{{ $_ := set $secrets "hubble-relay-client-certs" "tls" }}{{ end }}
{{- range $name, $stem := $secrets }}
{{- /* A real run keeps the CA, and from 1.18 the others. A dry run cannot look them up. */}}
{{- $keep := or (eq $stem "ca") (semverCompare ">=1.18" $.Chart.Version) }}
{{- $old := and $keep (lookup "v1" "Secret" $.Release.Namespace $name).data }}
{{- $key := genPrivateKey "ecdsa" }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  {{- if semverCompare ">=1.19" $.Chart.Version }}
  labels: {cilium.io/helm-template-non-idempotent: "true"}
  {{- end }}
data:
  {{- $old | default (dict (print $stem ".crt") (b64enc (genCAWithKey $name 365 $key).Cert) (print $stem ".key") (b64enc $key)) | toYaml | nindent 2 }}
{{- end }}
{{- end }}

{{- if $hubble.relay.enabled }}
{{- $data := dict "config.yaml" (print "listen-address: :" $hubble.relay.listenPort) | toYaml }}
{{- include "configmap" (dict "root" . "name" "hubble-relay-config" "data" $data) }}
{{- include "account" (dict "root" . "name" "hubble-relay") }}
{{- include "workload" (dict "root" . "kind" "Deployment" "name" "hubble-relay"
  "selector" (dict "k8s-app" "hubble-relay") "values" $hubble.relay "containers" (dict "hubble-relay" $hubble.relay.image)
  "rollOut" $hubble.relay.rollOutPods "checksum" (dict "hubble-relay" $data)) }}
{{- end }}

{{- if $hubble.ui.enabled }}
{{- $data := dict "nginx.conf" (print "location " $hubble.ui.baseUrl " {}") | toYaml }}
{{- include "configmap" (dict "root" . "name" "hubble-ui-nginx" "data" $data) }}
{{- include "account" (dict "root" . "name" "hubble-ui" "role" true) }}
{{- include "workload" (dict "root" . "kind" "Deployment" "name" "hubble-ui"
  "selector" (dict "k8s-app" "hubble-ui") "values" $hubble.ui
  "containers" (dict "frontend" $hubble.ui.frontend.image "backend" $hubble.ui.backend.image)
  "rollOut" $hubble.ui.rollOutPods "checksum" (dict "hubble-ui-nginx" $data)) }}
{{- end }}
{{- end }}
