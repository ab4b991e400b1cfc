{{- if .Values.api.enabled -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "moorage.metadata" "moorage-api" | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  selector:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: main
  ports:
    - name: api
      port: 443
      targetPort: api
---
# It has no caBundle, so an upgrade leaves the one that the replicas have published.
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  {{- include "moorage.metadata" "v1.insight.moorage.dev" | nindent 2 }}
spec:
  group: insight.moorage.dev
  version: v1
  groupPriorityMinimum: 100
  versionPriority: 100
  service:
    namespace: {{ .Release.Namespace | quote }}
    name: moorage-api
    port: 443
{{- if .Values.api.kueueVisibility }}
{{- range list "v1beta1" "v1beta2" }}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  {{- include "moorage.metadata" (printf "%s.visibility.kueue.x-k8s.io" .) | nindent 2 }}
spec:
  group: visibility.kueue.x-k8s.io
  version: {{ . }}
  groupPriorityMinimum: 100
  versionPriority: 100
  service:
    namespace: {{ $.Release.Namespace | quote }}
    name: moorage-api
    port: 443
{{- end }}
{{- end }}
{{- end }}
