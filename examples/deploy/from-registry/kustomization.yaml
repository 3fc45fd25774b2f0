apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
configMapGenerator:
  - name: davit
    namespace: davit-system
    files: [config.yaml]
    # The host follows the files, so a change needs no new pods.
    options: {disableNameSuffixHash: true}
