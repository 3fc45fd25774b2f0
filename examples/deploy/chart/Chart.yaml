apiVersion: v2
name: davit
description: Runs Kubernetes controllers that are compiled as WebAssembly components
type: application
version: 0.1.0
appVersion: 0.1.0
