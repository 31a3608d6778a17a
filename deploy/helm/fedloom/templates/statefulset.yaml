{{- if and (eq .Values.role "site") (not .Values.data) }}
  {{- fail "A site needs data, as in --set data.persistentVolumeClaim.claimName=NAME" }}
{{- end }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- $tolerations := .Values.tolerations }}
{{- if .Values.gpu.enabled }}
  {{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource 1)) }}
  {{- $taint := dict "key" .Values.gpu.resource "operator" "Exists" "effect" "NoSchedule" }}
  {{- $tolerations = append $tolerations $taint }}
{{- end }}
# Unlike a Deployment, a StatefulSet never runs two pods with the same key and state.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "fedloom.labels" . | nindent 4 }}
spec:
  replicas: 1
  serviceName: {{ .Release.Name | quote }}
  podManagementPolicy: Parallel # lets an upgrade replace a pod that never became ready
  selector:
    matchLabels: {{- include "fedloom.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "fedloom.labels" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        supplementalGroups: {{ toJson .Values.supplementalGroups }}
        seccompProfile: { type: RuntimeDefault }
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson $tolerations }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      containers:
        - name: {{ .Values.role }}
          image: {{ .Values.image | quote }}
          args: [{{ .Values.role }}, /kit, --state, /state]
          env:
            - { name: HF_HUB_OFFLINE, value: {{ ternary "0" "1" .Values.hub | quote }} }
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- if eq .Values.role "coordinator" }}
          ports:
            {{- range $name, $port := .Values.ports }}
            - { name: {{ $name }}, containerPort: {{ $port }} }
            {{- end }}
          {{- end }}
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          # Each probe starts Python, which is slow while training takes every core.
          startupProbe:
            exec: { command: [fedloom, health, /state] }
            periodSeconds: 5
            timeoutSeconds: 20
            failureThreshold: 60
          livenessProbe:
            exec: { command: [fedloom, health, /state] }
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 4
          readinessProbe:
            exec: { command: [fedloom, health, /state, --ready] }
            periodSeconds: 20
            timeoutSeconds: 20
          volumeMounts:
            # As a whole folder: Kubernetes never updates a subPath when the Secret changes.
            - { name: kit, mountPath: /kit, readOnly: true }
            - { name: state, mountPath: /state }
            - { name: tmp, mountPath: /tmp }
            {{- range $name := list "data" "models" }}
            {{- if get $.Values $name }}
            - { name: {{ $name }}, mountPath: /{{ $name }}, readOnly: true }
            {{- end }}
            {{- end }}
      volumes:
        - name: kit
          secret:
            secretName: {{ .Values.kitSecret | quote }}
            defaultMode: 288 # 0440: the files belong to root, and are read through fsGroup
        - name: state
          persistentVolumeClaim:
            claimName: {{ .Values.state.existingClaim | default (print .Release.Name "-state") | quote }}
        - name: tmp
          emptyDir: {}
        {{- range $name := list "data" "models" }}
        {{- with get $.Values $name }}
        {{- $source := deepCopy . }}
        {{- /* Or fsGroup would change the group and mode of the owner's files. */}}
        {{- with $source.persistentVolumeClaim }}{{ $_ := set . "readOnly" true }}{{ end }}
        - name: {{ $name }}
          {{- toYaml $source | nindent 10 }}
        {{- end }}
        {{- end }}
