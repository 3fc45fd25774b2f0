# What ../render.sh makes manifests.yaml from. The RBAC comes from the grants in ../from-registry/config.yaml.
image: {repository: davit}
existingConfigMap: davit
