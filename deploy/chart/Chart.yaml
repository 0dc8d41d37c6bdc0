apiVersion: v2
name: fusewatch
description: Gets pods back on a working mount when their FUSE daemon dies
type: application
# Before 1.24, kubelet's staging paths have another shape.
kubeVersion: ">=1.24.0-0"
version: 0.1.0
appVersion: "0.1.0"
