# Argo CD's health check for Components:
#   kubectl patch configmap argocd-cm --namespace argocd --patch-file argocd-health.yaml
data:
  resource.customizations.health.davit.example_Component: |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "no host has seen this spec yet"}
    end
    for _, condition in ipairs(status.conditions or {}) do
      if condition.type == "Ready" then
        local health = "Degraded"
        if condition.reason == "Progressing" or condition.reason == "ShadowRun" then
          health = "Progressing"
        elseif condition.status == "True" then
          health = status.state == "Paused" and "Suspended" or "Healthy"
        end
        return {status = health, message = condition.message}
      end
    end
    return {status = "Progressing", message = "it has no condition Ready yet"}
