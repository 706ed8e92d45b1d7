{{/* The data of cilium-config. Keys of $always are written even when false, those of $ifSet are not. */}}
{{- define "config" }}
{{- $v := .Values }}
{{- $pool := eq $v.ipam.mode "cluster-pool" }}
{{- $bgp := $v.bgpControlPlane }}
{{- $always := dict
  "auto-direct-node-routes" $v.autoDirectNodeRoutes
  "bpf-lb-acceleration" $v.loadBalancer.acceleration
  "bpf-lb-sock" $v.socketLB.enabled
  "cluster-id" (int $v.cluster.id)
  "cluster-name" $v.cluster.name
  "cni-exclusive" $v.cni.exclusive
  "custom-cni-conf" $v.cni.customConf
  "datapath-mode" $v.bpf.datapathMode
  "mesh-auth-enabled" (semverCompare "<1.19" .Chart.Version)
  "debug" $v.debug.enabled
  "enable-hubble" $v.hubble.enabled
  "enable-ipv4" $v.ipv4.enabled
  "enable-ipv4-masquerade" $v.enableIPv4Masquerade
  "enable-ipv6" $v.ipv6.enabled
  "enable-ipv6-masquerade" $v.enableIPv6Masquerade
  "enable-l7-proxy" $v.l7Proxy
  "enable-policy" $v.policyEnforcementMode
  "external-envoy-proxy" (include "envoy" . | eq "true")
  "identity-allocation-mode" $v.identityAllocationMode
  "ipam" $v.ipam.mode
  "kube-proxy-replacement" $v.kubeProxyReplacement
  "monitor-aggregation" $v.bpf.monitorAggregation
  "preallocate-bpf-maps" $v.bpf.preallocateMaps
  "routing-mode" ($v.routingMode | default "tunnel")
  "tunnel-protocol" ($v.tunnelProtocol | default "vxlan")
}}
{{- $ifSet := dict
  "bgp-secrets-namespace" (and $bgp.enabled $bgp.secretsNamespace.name)
  "bpf-lb-algorithm" $v.loadBalancer.algorithm
  "bpf-lb-mode" $v.loadBalancer.mode
  "bpf-lb-sock-hostns-only" $v.socketLB.hostNamespaceOnly
  "cluster-pool-ipv4-cidr" (and $pool $v.ipv4.enabled (join " " $v.ipam.operator.clusterPoolIPv4PodCIDRList))
  "cluster-pool-ipv4-mask-size" (and $pool $v.ipv4.enabled $v.ipam.operator.clusterPoolIPv4MaskSize)
  "cluster-pool-ipv6-cidr" (and $pool $v.ipv6.enabled (join " " $v.ipam.operator.clusterPoolIPv6PodCIDRList))
  "cluster-pool-ipv6-mask-size" (and $pool $v.ipv6.enabled $v.ipam.operator.clusterPoolIPv6MaskSize)
  "cni-chaining-mode" $v.cni.chainingMode
  "tunnel-port" $v.tunnelPort
  "devices" (join " " $v.devices)
  "enable-bandwidth-manager" $v.bandwidthManager.enabled
  "enable-bbr" (and $v.bandwidthManager.enabled $v.bandwidthManager.bbr)
  "enable-bgp-control-plane" $bgp.enabled
  "enable-bgp-control-plane-status-report" (and $bgp.enabled (toString $bgp.statusReport.enabled))
  "enable-bpf-masquerade" $v.bpf.masquerade
  "enable-gateway-api" $v.gatewayAPI.enabled
  "enable-host-firewall" $v.hostFirewall.enabled
  "enable-ingress-controller" $v.ingressController.enabled
  "enable-ipsec" (and $v.encryption.enabled (eq $v.encryption.type "ipsec"))
  "enable-l2-announcements" $v.l2announcements.enabled
  "enable-wireguard" (and $v.encryption.enabled (eq $v.encryption.type "wireguard"))
  "encrypt-node" (and $v.encryption.enabled $v.encryption.nodeEncryption)
  "hubble-metrics" (join " " $v.hubble.metrics.enabled)
  "ipv4-native-routing-cidr" $v.ipv4NativeRoutingCIDR
  "ipv6-native-routing-cidr" $v.ipv6NativeRoutingCIDR
  "k8s-client-burst" $v.k8sClientRateLimit.burst
  "k8s-client-qps" $v.k8sClientRateLimit.qps
  "mtu" $v.MTU
  "prometheus-serve-addr" (and $v.prometheus.enabled ":9962")
}}
{{- $data := dict }}
{{- range $key, $value := $always }}{{ $_ := set $data $key (toString $value) }}{{ end }}
{{- range $key, $value := $ifSet }}{{ if $value }}{{ $_ := set $data $key (toString $value) }}{{ end }}{{ end }}
{{- range $key, $value := $v.extraConfig }}{{ $_ := set $data $key $value }}{{ end }}
{{- toYaml $data }}
{{- end }}
