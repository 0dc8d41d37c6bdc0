# Every value that the chart began with, none at its default except config.version. This file never changes.
global: {team: storage}
image: {repository: registry.example/fusewatch, tag: custom, pullPolicy: Always}
imagePullSecrets: [{name: registry}]
kubeletDir: /var/lib/k0s/kubelet
config:
  version: 1
  dryRun: true
  method: evict
  maxGracePeriod: 1m30s
  restage: false
  spareLocalData: true
  drivers: {include: [csi.example.com, vendor/flex], exclude: [Other.example.com]}
  namespaces: {include: [web], exclude: [kube-system]}
  podSelector: "tier in (web, api),!batch"
  ownerKinds: [ReplicaSet, CloneSet.apps.kruise.io]
  driverSettings:
    csi.example.com: {wait: 20s, hold: false}
    csi.juicefs.com: {wait: 0}
triggers: [fanotify]
scanInterval: 1m
logLevel: debug
resources:
  requests: {cpu: 20m, memory: 64Mi}
  limits: {memory: 512Mi}
tolerations: [{key: gpu, operator: Exists}]
nodeSelector: {pool: storage}
priorityClassName: high
podAnnotations: {team: storage}
admissionPolicy: {enabled: false}
podMonitor: {enabled: true, labels: {release: monitors}, interval: 1m}
prometheusRule: {enabled: true, labels: {release: rules}}
