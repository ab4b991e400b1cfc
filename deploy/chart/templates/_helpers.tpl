{{/* Names are fixed: the controller knows its webhook configuration and Lease by name, so a cluster has one release. */}}
{{- define "moorage.metadata" -}}
name: {{ . }}
labels:
  app.kubernetes.io/name: moorage
{{- end }}

{{/* Takes the root and the name of a plugin that is on by default. Gives nothing if the config switches it off. */}}
{{- define "moorage.runs" -}}
{{- if dig "plugins" (last .) "enabled" true (first .).Values.config }}true{{ end }}
{{- end }}

{{/* The spec.schedulerNames that Moorage answers to, in its own order, with spaces between. */}}
{{- define "moorage.schedulerNames" -}}
{{- $names := .Values.config.schedulerNames | default (list "moorage") }}
{{- range (.Files.Get "files/webhooks.json" | fromJson).schedulers }}
{{- if has .system $.Values.serve }}{{ $names = append $names .name }}{{ end }}
{{- end }}
{{- $names | uniq | join " " }}
{{- end }}

{{- define "moorage.image" -}}
{{- with .Values.image }}
{{- .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}

{{- /* Not empty if jobs may have accounts. Their admission policy has no stable API before Kubernetes 1.30. */ -}}
{{- define "moorage.jobAccounts" -}}
{{- if and .Values.rbac.jobAccounts (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}true{{ end }}
{{- end }}

{{- define "moorage.bytes" -}}
{{- if kindIs "string" . }}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- mulf (regexFind "^[0-9.]+" .) (get $units (regexFind "[A-Za-z]*$" .)) | int64 }}
{{- else }}
{{- int64 . }}
{{- end }}
{{- end }}

{{- define "moorage.logBytes" -}}
{{- include "moorage.bytes" (dig "log" "maxSize" "1Gi" .Values.config) }}
{{- end }}

{{/* The default leaves room for SQLite's write-ahead log, and for a damaged log that was set aside. */}}
{{- define "moorage.storageSize" -}}
{{- if .Values.storage.size }}
{{- toJson .Values.storage.size }}
{{- else }}
{{- add (div (mul (include "moorage.logBytes" .) 2) 1048576) 1024 }}Mi
{{- end }}
{{- end }}
