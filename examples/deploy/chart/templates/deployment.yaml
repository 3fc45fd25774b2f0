apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "davit.metadata" (list . .Release.Name) | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  # A pod with webhooks is ready before its caches are, so give those a start before the next old pod goes.
  minReadySeconds: 15
  selector:
    matchLabels:
      {{- include "davit.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "davit.selector" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ quote .Release.Name }}
      # Syncs get 30 s. Releasing the Lease, flushing events and closing the servers then get 10 s each at most.
      terminationGracePeriodSeconds: 65
      # A Service named davit-... would otherwise add variables that start with DAVIT_, as the host's settings do.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "davit.selector" . | nindent 14 }}
      containers:
        - name: host
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --config=/etc/davit/config.yaml
            - {{ .Values.sharding | ternary "--sharding" "--leader-elect" }}
            - --leader-election-id={{ .Release.Name }}
            {{- if .Values.shadow }}
            - --shadow
            {{- end }}
            {{- if .Values.webhooks.enabled }}
            - --webhook-service={{ .Release.Name }}-webhooks:{{ .Values.webhooks.port }}
            {{- end }}
            {{- /* The host reads keys at its start. They are named by their content, so that a change gives new pods. */}}
            {{- range .Values.verifyKeys }}
            - --verify-key=/etc/davit-keys/{{ sha256sum . | trunc 16 }}.pub
            {{- end }}
            - --metrics-secure
            - --graceful-shutdown-timeout=30s
            - --cache-dir=/var/cache/davit/host
            - --log-format=json
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            {{- if .Values.registrySecret }}
            - {name: DOCKER_CONFIG, value: /etc/davit-registries}
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: probes, containerPort: 8000}
            - {name: metrics, containerPort: 8080}
            {{- if .Values.webhooks.enabled }}
            - {name: webhooks, containerPort: 9443}
            {{- end }}
          livenessProbe:
            httpGet: {path: /livez, port: probes}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            # No subPath, or the kubelet would not update the files.
            - {name: config, mountPath: /etc/davit, readOnly: true}
            - {name: cache, mountPath: /var/cache/davit}
            {{- if .Values.verifyKeys }}
            - {name: keys, mountPath: /etc/davit-keys, readOnly: true}
            {{- end }}
            {{- if .Values.registrySecret }}
            - {name: registries, mountPath: /etc/davit-registries, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ .Values.existingConfigMap | default .Release.Name | quote }}}
        - name: cache
          emptyDir: {sizeLimit: {{ quote .Values.cacheSize }}}
        {{- if .Values.verifyKeys }}
        - name: keys
          configMap: {name: {{ .Release.Name }}-keys}
        {{- end }}
        {{- with .Values.registrySecret }}
        - name: registries
          secret:
            secretName: {{ quote . }}
            items: [{key: .dockerconfigjson, path: config.json}]
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "davit.metadata" (list . .Release.Name) | nindent 2 }}
spec:
  maxUnavailable: 1
  # One stuck component can make all pods unready, and that must not hold up the draining of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "davit.selector" . | nindent 6 }}
