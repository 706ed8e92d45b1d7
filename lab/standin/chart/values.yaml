# Names and defaults as in the real chart. charts.py fills in the version and digest.
agent: true
rollOutCiliumPods: false
podAnnotations: {}
podLabels: {}
resources: {}
extraArgs: []
extraEnv: []
extraConfig: {}
imagePullSecrets: []
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{operator: Exists}]
updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 2}}
image: {override: null, repository: quay.io/cilium/cilium, tag: "v@VERSION@", digest: "sha256:@DIGEST@", useDigest: true}
upgradeCompatibility: null
k8sServiceHost: ""
k8sServicePort: ""
k8sClientRateLimit: {qps: null, burst: null}
kubeProxyReplacement: "false"
cluster: {name: default, id: 0}
debug: {enabled: false}
MTU: 0
devices: null
routingMode: ""
tunnelProtocol: ""
tunnelPort: 0
autoDirectNodeRoutes: false
ipv4NativeRoutingCIDR: ""
ipv6NativeRoutingCIDR: ""
enableIPv4Masquerade: true
enableIPv6Masquerade: true
identityAllocationMode: crd
policyEnforcementMode: default
l7Proxy: true
ipv4: {enabled: true}
ipv6: {enabled: false}
ipam:
  mode: cluster-pool
  operator:
    clusterPoolIPv4PodCIDRList: [10.0.0.0/8]
    clusterPoolIPv4MaskSize: 24
    clusterPoolIPv6PodCIDRList: ["fd00::/104"]
    clusterPoolIPv6MaskSize: 120
bpf: {datapathMode: veth, masquerade: null, monitorAggregation: medium, preallocateMaps: false}
cni: {exclusive: true, customConf: false, chainingMode: null}
loadBalancer: {mode: null, algorithm: null, acceleration: disabled}
socketLB: {enabled: false, hostNamespaceOnly: null}
bandwidthManager: {enabled: false, bbr: false}
hostFirewall: {enabled: false}
prometheus: {enabled: false}
l2announcements: {enabled: false}
ingressController: {enabled: false}
gatewayAPI: {enabled: false, gatewayClass: {create: auto}}
bgpControlPlane: {enabled: false, secretsNamespace: {name: kube-system}, statusReport: {enabled: true}}
encryption: {enabled: false, type: ipsec, nodeEncryption: false, ipsec: {secretName: cilium-ipsec-keys}}
operator:
  enabled: true
  replicas: 2
  rollOutPods: false
  podAnnotations: {}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
  image: {override: null, repository: quay.io/cilium/operator, tag: "v@VERSION@", genericDigest: "sha256:@DIGEST@", useDigest: true}
envoy:
  enabled: null
  rollOutPods: false
  podAnnotations: {}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]
  connectTimeoutSeconds: 2
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 2}}
  image: {override: null, repository: quay.io/cilium/cilium-envoy, tag: "v@VERSION@", digest: "sha256:@DIGEST@", useDigest: true}
hubble:
  enabled: true
  metrics: {enabled: null}
  tls: {enabled: true}
  relay:
    enabled: false
    replicas: 1
    rollOutPods: false
    podAnnotations: {}
    listenPort: "4245"
    image: {override: null, repository: quay.io/cilium/hubble-relay, tag: "v@VERSION@", digest: "sha256:@DIGEST@", useDigest: true}
  ui:
    enabled: false
    replicas: 1
    rollOutPods: false
    podAnnotations: {}
    baseUrl: /
    frontend:
      image: {override: null, repository: quay.io/cilium/hubble-ui, tag: v0.13.5, digest: "", useDigest: true}
    backend:
      image: {override: null, repository: quay.io/cilium/hubble-ui-backend, tag: v0.13.5, digest: "", useDigest: true}
preflight:
  enabled: false
  validateCNPs: true
  tolerations: [{operator: Exists}]
  image: {override: null, repository: quay.io/cilium/cilium, tag: "v@VERSION@", digest: "sha256:@DIGEST@", useDigest: true}
