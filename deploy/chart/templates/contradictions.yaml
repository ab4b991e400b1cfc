{{- /* Values that contradict each other. A schema could refuse some of them, but could not say why. */}}
{{- $v := .Values }}
{{- $names := include "moorage.schedulerNames" . | splitList " " }}

{{- range $v.delegate }}
  {{- if has . $v.serve }}
    {{- fail (printf "%s cannot be in both serve and delegate" .) }}
  {{- end }}
  {{- if and (ne . "kueue") (not $v.webhook.enabled) }}
    {{- fail (printf "delegating to %s needs webhook.enabled" .) }}
  {{- end }}
  {{- if has . $v.crds.dialects }}
    {{- fail (printf "crds.dialects cannot have %s: a system that is delegated to has its own CRDs" .) }}
  {{- end }}
{{- end }}
{{- range (.Files.Get "files/webhooks.json" | fromJson).schedulers }}
  {{- if and (has .system $v.delegate) (has .name $names) }}
    {{- fail (printf "config.schedulerNames cannot have %s, which is delegated to" .name) }}
  {{- end }}
{{- end }}
{{- range $name, $plugin := $v.config.plugins }}
  {{- if and (regexMatch "^(kai|kueue|volcano|yunikorn)(-delegate)?$" $name) (hasKey $plugin "enabled") }}
    {{- fail (printf "use serve or delegate in place of config.plugins.%s.enabled, so that the rights follow" $name) }}
  {{- end }}
{{- end }}

{{- if has $v.schedulerName $names }}
  {{- fail (printf "schedulerName cannot be %s, which Moorage serves: nothing would start its own pods" $v.schedulerName) }}
{{- end }}
{{- range concat (keys $v.podLabels) (keys $v.podAnnotations) | sortAlpha }}
  {{- if regexMatch "^((.+\\.)?moorage\\.dev/|kueue\\.x-k8s\\.io/|app\\.kubernetes\\.io/(name|component)$|checksum/config$)" . }}
    {{- fail (printf "podLabels and podAnnotations cannot have %s, which Moorage or its chart acts on" .) }}
  {{- end }}
{{- end }}

{{- $shards := list }}
{{- range $v.shards }}
  {{- if has .name $shards }}
    {{- fail (printf "two shards are named %s" .name) }}
  {{- end }}
  {{- $shards = append $shards .name }}
{{- end }}

{{- if and $v.postgres.secretName (or $v.storage.persistent $v.storage.size) }}
  {{- fail "storage is not used with postgres.secretName; set only one of them" }}
{{- end }}
{{- if and $v.storage.storageClassName (not $v.storage.persistent) }}
  {{- fail "storage.storageClassName needs storage.persistent" }}
{{- end }}
{{- if and $v.storage.size (le (include "moorage.bytes" $v.storage.size | int64) (include "moorage.logBytes" . | int64)) }}
  {{- fail "storage.size must be above config.log.maxSize, which is 1Gi by default" }}
{{- end }}

{{- if and (not $v.webhook.enabled) (or $v.webhook.configuration $v.webhook.readyBeforeSync) }}
  {{- fail "webhook.configuration and webhook.readyBeforeSync need webhook.enabled" }}
{{- end }}
{{- if and $v.api.enabled $v.webhook.enabled (eq (int $v.api.port) (int $v.webhook.port)) }}
  {{- fail "api.port and webhook.port must differ" }}
{{- end }}
{{- if and $v.api.kueueVisibility (not (and $v.api.enabled (has "kueue" $v.serve))) }}
  {{- fail "api.kueueVisibility needs api.enabled, and kueue in serve" }}
{{- end }}
{{- if and $v.image.tag $v.image.digest }}
  {{- fail "give image.tag or image.digest, not both" }}
{{- end }}
