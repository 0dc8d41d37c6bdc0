#!/usr/bin/env bash
# Prints deploy/install.yaml.
. "$(dirname "$0")/lib.sh"
cat <<'YAML'
# Generated from deploy/chart by "make generate". Needs Kubernetes 1.30 or later.
apiVersion: v1
kind: Namespace
metadata:
  name: fusewatch
  labels:
    pod-security.kubernetes.io/enforce: privileged
YAML
helm template fusewatch "$root/deploy/chart" --namespace fusewatch --no-hooks | grep -v -e '^# Source:' -e '^ *$'
