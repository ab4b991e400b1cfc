{{/* Takes the root, the shard and the labels that select its pods. */}}
{{- define "moorage.pod" -}}
{{- $v := .root.Values }}
{{- $webhook := and $v.webhook.enabled (not .shard.name) }}
{{- $api := and $v.api.enabled (not .shard.name) -}}
metadata:
  labels: {{- merge dict .selector $v.podLabels | toYaml | nindent 4 }}
  annotations:
    checksum/config: {{ toYaml $v.config | sha256sum | quote }}
    {{- with $v.podAnnotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  serviceAccountName: moorage
  schedulerName: {{ quote $v.schedulerName }}
  priorityClassName: {{ $v.priorityClassName | default "moorage" | quote }}
  # They would be variables named MOORAGE_*, like its settings.
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    seccompProfile:
      type: RuntimeDefault
    {{- range $key, $id := $v.podSecurityContext }}
    {{ $key }}: {{ int64 $id }}
    {{- end }}
  {{- with $v.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- range $field := list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
  {{- with get $v $field }}
  {{ $field }}: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- end }}
  {{- if not $v.topologySpreadConstraints }}
  topologySpreadConstraints:
    {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
    - topologyKey: {{ . }}
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      matchLabelKeys: [pod-template-hash]
      labelSelector:
        matchLabels: {{- toYaml $.selector | nindent 10 }}
    {{- end }}
  {{- end }}
  containers:
    - name: moorage
      image: {{ include "moorage.image" .root | quote }}
      imagePullPolicy: {{ $v.image.pullPolicy }}
      args:
        - run
        - --config=/etc/moorage/config.yaml
        - --listen=:8080
        - --log-level={{ $v.logLevel }}
        - --leader-elect
        - --lease-namespace={{ .root.Release.Namespace }}
        - --lease-duration={{ $v.leaseDuration }}
        {{- if not $v.postgres.secretName }}
        - --data-dir=/var/lib/moorage
        {{- end }}
        {{- with $v.nodePool }}
        - {{ print "--node-selector=" . | quote }}
        {{- end }}
        {{- if .shard.name }}
        - --shard={{ .shard.name }}
        {{- else }}
        {{- range $v.serve }}
        - --serve={{ . }}
        {{- end }}
        {{- range $v.delegate }}
        - --delegate={{ . }}
        {{- end }}
        {{- end }}
        {{- if $webhook }}
        - --webhook=:{{ $v.webhook.port }}
        {{- end }}
        {{- if $api }}
        - --api=:{{ $v.api.port }}
        {{- end }}
      {{- if or $v.postgres.secretName $v.env }}
      env:
        {{- with $v.postgres.secretName }}
        - name: MOORAGE_POSTGRES
          valueFrom:
            secretKeyRef:
              name: {{ quote . }}
              key: {{ quote $v.postgres.secretKey }}
        {{- end }}
        {{- with $v.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
      {{- with $v.envFrom }}
      envFrom: {{- toYaml . | nindent 8 }}
      {{- end }}
      ports:
        - name: http
          containerPort: 8080
        {{- if $webhook }}
        - name: webhook
          containerPort: {{ $v.webhook.port }}
        {{- end }}
        {{- if $api }}
        - name: api
          containerPort: {{ $v.api.port }}
        {{- end }}
      startupProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: {{ div $v.startupSeconds 2 }}
      # The Lease deals with a leader that stalls, so a restart need not be quick.
      livenessProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: 6
      # A watch that reconnects must not take every replica out of the webhook's Service.
      readinessProbe:
        httpGet: {path: /readyz{{ if and $webhook $v.webhook.readyBeforeSync }}/webhook{{ end }}, port: http}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 12
      {{- if or $webhook $api }}
      # It answers until the Services have stopped sending to it. The webhook fails closed.
      lifecycle:
        preStop:
          exec:
            command: [sleep, "5"]
      {{- end }}
      resources: {{- .shard.resources | default $v.resources | toYaml | nindent 8 }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      volumeMounts:
        - name: config
          mountPath: /etc/moorage
          readOnly: true
        - name: scratch
          mountPath: /tmp
        {{- if not $v.postgres.secretName }}
        - name: data
          mountPath: /var/lib/moorage
        {{- end }}
        {{- with $v.volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    - name: config
      configMap:
        name: moorage
    - name: scratch
      emptyDir: {}
    {{- if not (or $v.postgres.secretName $v.storage.persistent) }}
    - name: data
      emptyDir:
        sizeLimit: {{ include "moorage.storageSize" .root }}
    {{- end }}
    {{- with $v.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
