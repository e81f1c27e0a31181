{{- /* The proxy's settings as JSON, under their variables' names, with values as text. */}}
{{- define "lbproxy.settings" -}}
{{- $settings := dict "LBPROXY_METRICS_PORT" "9464" }}
{{- /* Keys spelt as in values.yaml go first, so that any other spelling overrides a default. */}}
{{- range $isPlain := list true false }}
{{- range $key, $value := $.Values.settings }}
{{- $name := $key | upper | trimPrefix "LBPROXY_" }}
{{- if and (eq $isPlain (eq $key $name)) (not (kindIs "invalid" $value)) }}
{{- /* As JSON, a million stays 1000000, and a list is one that lbproxy reads. */}}
{{- $text := ternary $value (toJson $value) (kindIs "string" $value) }}
{{- $_ := set $settings (print "LBPROXY_" $name) $text }}
{{- end }}
{{- end }}
{{- end }}
{{- if hasKey $settings "LBPROXY_DRAIN_TIMEOUT" }}
{{- fail "set drainSeconds, not DRAIN_TIMEOUT: the grace period follows it" }}
{{- end }}
{{- set $settings "LBPROXY_DRAIN_TIMEOUT" (toJson .Values.drainSeconds) | toJson }}
{{- end }}

{{- /* Not empty if the chart runs Valkey: for several replicas that are given no Redis. */}}
{{- define "lbproxy.runsValkey" -}}
{{- $given := concat .Values.secret.files (include "lbproxy.settings" . | fromJson | keys) }}
{{- range .Values.env }}{{ $given = append $given .name }}{{ end }}
{{- $hasRedis := or (has "LBPROXY_REDIS_URL" $given) (has "LBPROXY_REDIS_URL_FILE" $given) }}
{{- if and .Values.valkey.enabled (gt (int .Values.replicas) 1) (not $hasRedis) }}true{{ end }}
{{- end }}

{{- /* Valkey's password: the installed one, or a new one. Every template gets the same. */}}
{{- define "lbproxy.valkeyPassword" -}}
{{- if not (hasKey .Values.valkey "generated") }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (print .Release.Name "-valkey") }}
{{- $password := dig "data" "VALKEY_PASSWORD" "" $installed | b64dec | default (randAlphaNum 40) }}
{{- $_ := set .Values.valkey "generated" $password }}
{{- end }}
{{- .Values.valkey.generated }}
{{- end }}

{{- /* A pod's annotation that restarts Valkey and the proxies together if the password changes. */}}
{{- define "lbproxy.valkeyChecksum" -}}
checksum/valkey-password: {{ include "lbproxy.valkeyPassword" . | sha256sum | quote }}
{{- end }}
