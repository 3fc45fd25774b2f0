components:
  - source: oci://registry.example/davit/replicator:stable
    # A later revision that asks for more is refused.
    grants:
      - {resource: configmaps, verbs: [list, watch, create, update, delete]}
      - {resource: secrets, verbs: [list, watch, create, update, delete]}
      - {resource: namespaces, verbs: [list, watch]}
