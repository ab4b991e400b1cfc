{{/* Puts together what `moorage webhooks` printed for this serve and delegate. deploy/webhook_table.py has the format. */}}
{{- define "moorage.builtInWebhooks" -}}
{{- $table := .Files.Get "files/webhooks.json" | fromJson }}
{{- $config := .Values.config }}
{{- range $table.shapedBy }}
  {{- if or (has . ($config.order | default list)) (and (ne . "gpus") (not (include "moorage.runs" (list $ .)))) }}
    {{- fail (printf "the config disables or orders the plugin %s, which changes the webhooks; give webhook.configuration" .) }}
  {{- end }}
{{- end }}
{{- if and (has "kueue" .Values.serve) (dig "plugins" "kueue" "settings" "manageJobsWithoutQueueName" false $config) }}
  {{- fail "manageJobsWithoutQueueName changes the webhooks; give webhook.configuration" }}
{{- end }}

{{- $webhooks := list }}
{{- $choice := printf "serve=%s delegate=%s" (.Values.serve | sortAlpha | join ",") (.Values.delegate | sortAlpha | join ",") }}
{{- range get $table.choices $choice | splitList " " | compact }}
  {{- $webhook := dict "matchConditions" list }}
  {{- range get $table.webhooks . | splitList " " }}
    {{- $part := get $table.parts . }}
    {{- if $part.expression }}
      {{- $_ := set $webhook "matchConditions" (append $webhook.matchConditions $part) }}
    {{- else }}
      {{- range $field, $value := $part }}{{ $_ := set $webhook $field $value }}{{ end }}
    {{- end }}
  {{- end }}
  {{- if or (ne $webhook.name "pods.outfit.moorage.dev") (include "moorage.runs" (list $ "gpus")) }}
    {{- $webhooks = append $webhooks $webhook }}
  {{- end }}
{{- end }}

{{- $exempt := list "kube-system" "moorage-system" .Release.Namespace | uniq | sortAlpha }}
{{- $names := printf "[\"%s\"]" (include "moorage.schedulerNames" . | replace " " "\", \"") }}
{{- $trusted := dig "plugins" "yunikorn" "settings" "trustedUsers" $table.trustedUsers $config }}
{{- $text := toJson $webhooks | replace "\"@EXEMPT@\"" (toJson $exempt) | replace "@NAMESPACE@" .Release.Namespace }}
{{- $text = replace "@SCHEDULERS@" (include "moorage.escaped" $names) $text }}
{{- $text = replace "@TRUSTED@" (include "moorage.escaped" (include "moorage.escaped" $trusted)) $text }}
{{- fromJsonArray $text | toYaml }}
{{- end }}

{{/* The text as it stands inside a JSON or CEL string. */}}
{{- define "moorage.escaped" -}}
{{- toRawJson . | trimPrefix "\"" | trimSuffix "\"" }}
{{- end }}

{{- define "moorage.givenWebhooks" -}}
{{- $webhooks := (fromYaml .Values.webhook.configuration).webhooks }}
{{- range $webhooks | required "webhook.configuration must be what `moorage webhooks` prints" }}
  {{- if ne (print (dig "clientConfig" "service" "namespace" "" .)) $.Release.Namespace }}
    {{- fail (printf "print webhook.configuration with --service %s/moorage" $.Release.Namespace) }}
  {{- end }}
{{- end }}
{{- toYaml $webhooks }}
{{- end }}
