apiVersion: v2
name: davit
description: Runs Kubernetes controllers that are compiled as WebAssembly components
type: application
version: 0.2.0
appVersion: 0.2.0
