{{- $v := .Values }}
{{- $native := and (eq $v.routingMode "native") $v.enableIPv4Masquerade (semverCompare ">=1.18" .Chart.Version) }}
{{- range $message, $wrong := dict
  "tunnel was removed: use routingMode and tunnelProtocol" $v.tunnel
  "Hubble UI requires .Values.hubble.relay.enabled=true" (and $v.hubble.ui.enabled (not $v.hubble.relay.enabled))
  "Hubble Relay requires .Values.hubble.enabled=true" (and $v.hubble.relay.enabled (not $v.hubble.enabled))
  "Ingress and Gateway API need l7Proxy" (and (or $v.gatewayAPI.enabled $v.ingressController.enabled) (not $v.l7Proxy))
  "kubeProxyReplacement must be true or false" (not (has (toString $v.kubeProxyReplacement) (list "true" "false")))
  "The cluster name is invalid" (not (regexMatch "^[a-z0-9]([-a-z0-9]{0,30}[a-z0-9])?$" $v.cluster.name))
  "The cluster name is invalid: default needs cluster.id 0" (and (eq $v.cluster.name "default") $v.cluster.id)
  "native routing with masquerade needs ipv4NativeRoutingCIDR" (and $native (not $v.ipv4NativeRoutingCIDR))
}}
{{- if $wrong }}{{ fail $message }}{{ end }}
{{- end }}
