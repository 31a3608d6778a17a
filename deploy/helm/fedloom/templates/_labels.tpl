{{- define "fedloom.selector" -}}
app.kubernetes.io/name: fedloom
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: {{ .Values.role }}
{{- end }}

{{- define "fedloom.labels" -}}
{{ include "fedloom.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
