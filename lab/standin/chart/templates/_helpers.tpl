{{- define "image" -}}
{{- $digest := .digest | default .genericDigest -}}
{{- .override | default (printf "%s%s:%s%s" .repository (hasKey . "genericDigest" | ternary "-generic" "") .tag (and .useDigest $digest | empty | ternary "" (printf "@%s" $digest))) -}}
{{- end }}

{{- define "envoy" -}}
{{- if and .Values.l7Proxy (ne (toString .Values.envoy.enabled) "false") }}true{{ end -}}
{{- end }}

{{/* Takes: root, kind, name, app, selector, values, containers (name to image), and optionally
     labels, account, checksum (annotation to content), rollOut, host and secret. */}}
{{- define "workload" }}
{{- $all := .root.Values }}
{{- $labels := merge (dict "app.kubernetes.io/part-of" "cilium" "app.kubernetes.io/name" (.app | default .name)) .selector (.labels | default dict) }}
{{- $annotations := deepCopy (.values.podAnnotations | default dict) }}
{{- if .rollOut }}
{{- range $key, $content := .checksum }}{{ $_ := set $annotations (printf "cilium.io/%s-configmap-checksum" $key) (sha256sum $content) }}{{ end }}
{{- end }}
{{- $env := .values.extraEnv | default list }}
{{- if and .host $all.k8sServiceHost }}
{{- $env = concat $env (list (dict "name" "KUBERNETES_SERVICE_HOST" "value" $all.k8sServiceHost) (dict "name" "KUBERNETES_SERVICE_PORT" "value" (toString $all.k8sServicePort))) }}
{{- end }}
---
apiVersion: apps/v1
kind: {{ .kind }}
metadata:
  name: {{ .name }}
  namespace: {{ .root.Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{ toJson .selector }}
  {{- if eq .kind "Deployment" }}
  replicas: {{ hasKey .values "replicas" | ternary .values.replicas 1 }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 25%, maxUnavailable: 1}}
  {{- else if .values.updateStrategy }}
  updateStrategy: {{ toJson .values.updateStrategy }}
  {{- end }}
  template:
    metadata:
      labels: {{ merge (dict) $labels (.values.podLabels | default dict) | toJson }}
      {{- with $annotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ .account | default .name }}
      {{- if .host }}
      hostNetwork: true
      {{- end }}
      {{- range $key, $value := merge (pick .values "nodeSelector" "tolerations") (pick $all "imagePullSecrets") }}
      {{- if $value }}
      {{ $key }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      {{- if eq .name "cilium-operator" }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {io.cilium/app: operator}}}
      {{- end }}
      {{- if eq .name "cilium" }}
      initContainers:
        - {name: config, image: {{ include "image" .values.image | quote }}}
      {{- end }}
      containers:
        {{- range $name, $image := .containers }}
        - name: {{ $name }}
          image: {{ include "image" $image | quote }}
          {{- range $key, $value := dict "env" $env "args" $.values.extraArgs "resources" $.values.resources }}
          {{- if $value }}
          {{ $key }}: {{ toJson $value }}
          {{- end }}
          {{- end }}
        {{- end }}
      {{- with .secret }}
      volumes:
        - {name: cilium-ipsec-secrets, secret: {secretName: {{ . }}}}
      {{- end }}
{{- end }}

{{- define "account" }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ .name }}, namespace: {{ .root.Release.Namespace }}}
{{- if .role }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ .name }}, labels: {app.kubernetes.io/part-of: cilium}}
rules:
  - {apiGroups: [cilium.io], resources: ["*"], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ .name }}, labels: {app.kubernetes.io/part-of: cilium}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .name }}}
subjects: [{kind: ServiceAccount, name: {{ .name }}, namespace: {{ .root.Release.Namespace }}}]
{{- end }}
{{- end }}

{{- define "configmap" }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ .name }}, namespace: {{ .root.Release.Namespace }}}
data:
  {{- .data | nindent 2 }}
{{- end }}
