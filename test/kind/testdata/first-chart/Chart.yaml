apiVersion: v2
name: fusewatch
description: Gets pods back on a working mount when their FUSE daemon dies
type: application
version: 0.1.0
appVersion: "0.1.0"
