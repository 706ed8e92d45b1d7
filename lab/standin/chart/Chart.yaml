apiVersion: v2
name: cilium
description: The lab's stand-in for the Cilium chart
version: "@VERSION@"
appVersion: "@VERSION@"
