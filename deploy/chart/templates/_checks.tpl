{{/*
What values.schema.json cannot say, or not readably. Between them they refuse whatever the agent would:
a refused file would keep new agents from starting, and running ones on their earlier configuration.
*/}}
{{- define "fusewatch.checkValues" -}}
{{- include "fusewatch.checkDuration" (dict "key" "scanInterval" "value" .Values.scanInterval "least" 0.0 "mayBeZero" false) }}
{{- range $key := list "maxGracePeriod" "abortHungAfter" }}
{{- include "fusewatch.checkDuration" (dict "key" (print "config." $key) "value" (dig $key 0 $.Values.config) "least" 1.0 "mayBeZero" true) }}
{{- end }}
{{- /* The schema's propertyNames would not say where the bad name is. */}}
{{- $part := "[A-Za-z0-9]([-A-Za-z0-9]*[A-Za-z0-9])?" }}
{{- range $driver, $settings := .Values.config.driverSettings }}
{{- if or (gt (len $driver) 253) (not (regexMatch (printf "^%[1]s([./]%[1]s)*$" $part) $driver)) }}
{{- fail (printf "config.driverSettings: %q is not a driver's name" $driver) }}
{{- end }}
{{- include "fusewatch.checkDuration" (dict "key" (printf "config.driverSettings.%s.wait" $driver) "value" (dig "wait" 0 $settings) "least" 0.0 "mayBeZero" true) }}
{{- end }}
{{- if and (has "none" .Values.triggers) (gt (len .Values.triggers) 1) }}
{{- fail "triggers: none must stand alone" }}
{{- end }}
{{- $selector := dig "podSelector" "" .Values.config }}
{{- if or (not (regexMatch (include "fusewatch.selectorPattern" .) $selector)) (regexMatch "[-a-z0-9.]{254}/" $selector) }}
{{- fail (printf "config.podSelector: want a label selector such as \"tier=web,!batch\", got %q" $selector) }}
{{- end }}
{{- end }}

{{/* The schema has checked the form. dateModify parses as the agent does, and leaves the date as it is if the value overflows. */}}
{{- define "fusewatch.checkDuration" -}}
{{- $start := toDate "2006-01-02" "2000-01-01" }}
{{- $seconds := ((dateModify (toString .value) $start).Sub $start).Seconds }}
{{- $saysZero := not (regexMatch "[1-9]" (toString .value)) }}
{{- if and $saysZero (not .mayBeZero) }}
{{- fail (printf "%s must be above zero" .key) }}
{{- else if and (not $saysZero) (eq $seconds 0.0) }}
{{- fail (printf "%s: %v is out of range" .key .value) }}
{{- else if and (not $saysZero) (lt $seconds .least) }}
{{- fail (printf "%s: want 0, or at least %vs, got %v" .key .least .value) }}
{{- end }}
{{- end }}

{{/* The grammar of "kubectl -l". */}}
{{- define "fusewatch.selectorPattern" -}}
{{- $space := "[ \\t\\r\\n]" }}
{{- $name := "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?" }}
{{- $label := "[a-z0-9]([-a-z0-9]*[a-z0-9])?" }}
{{- $key := printf "(%[1]s(\\.%[1]s)*/)?%[2]s" $label $name }}
{{- $value := printf "%[1]s*(%[2]s)?%[1]s*" $space $name }}
{{- $exists := printf "(!%s*)?%s" $space $key }}
{{- $equals := printf "%s%s*(=|==|!=)%s" $key $space $value }}
{{- $compares := printf "%[1]s%[2]s*[<>]%[2]s*[0-9]{1,18}" $key $space }}
{{- $member := printf "%[1]s*%[2]s%[1]s*" $space $name }}
{{- $set := printf "%[1]s%[2]s+(in|notin)%[2]s*\\(%[3]s(,%[4]s)*(,%[2]s*)?\\)" $key $space $value $member }}
{{- $requirement := printf "%[1]s*(%[2]s|%[3]s|%[4]s|%[5]s)%[1]s*" $space $exists $equals $compares $set }}
{{- printf "^(%[1]s*|%[2]s(,%[2]s)*)$" $space $requirement }}
{{- end }}
