# All but the ConfigMap `davit`, which ../from-registry or ../from-volume adds.
# `namespace:` is left unset on purpose: it would move Roles out of the namespaces that they are for.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - manifests.yaml
images:
  - name: davit
    newName: registry.example/davit/host
    newTag: 0.2.0
