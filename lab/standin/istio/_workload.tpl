{{- define "workload" -}}
{{- $v := .root.Values -}}
apiVersion: apps/v1
kind: {{ .kind }}
metadata: {name: {{ .name }}, namespace: {{ .root.Release.Namespace }}}
spec:
  selector:
    matchLabels: {app: {{ .name }}}
  template:
    metadata:
      labels: {app: {{ .name }}}
      annotations: {{ toJson ($v.podAnnotations | default dict) }}
    spec:
      containers:
        - name: {{ .container }}
          image: {{ $v.global.hub }}/{{ .image }}:{{ $v.global.tag }}{{ if eq $v.profile "ambient" }}-distroless{{ end }}
          env:
            - {name: ISTIO_NAMESPACE, value: {{ $v.global.istioNamespace }}}
            {{- range $name, $value := $v.env }}
            - {name: {{ $name }}, value: {{ quote $value }}}
            {{- end }}
{{- end }}

{{- define "service" -}}
apiVersion: v1
kind: Service
metadata: {name: {{ .name }}, namespace: {{ .root.Release.Namespace }}}
spec:
  type: {{ .type }}
  selector: {app: {{ .name }}}
  ports: [{name: https, port: 443}]
{{- end }}
