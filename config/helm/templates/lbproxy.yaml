{{- $name := .Release.Name }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.tlsSecret) }}
{{- $settings := include "lbproxy.settings" . | fromJson }}
{{- $runsValkey := include "lbproxy.runsValkey" . }}
{{- $hasValkeySecret := and $runsValkey .Values.valkey.generatePassword }}
{{- $files := dict }}
{{- with .Values.tenants }}{{ $_ := set $files "tenants" . }}{{ end }}
{{- with .Values.models }}{{ $_ := set $files "models" . }}{{ end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app: {{ $name }} }
  template:
    metadata:
      labels: { app: {{ $name }} }
      annotations:
        {{- if not .Values.serviceMonitor.enabled }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ quote $settings.LBPROXY_METRICS_PORT }}
        {{- end }}
        {{- if $hasValkeySecret }}
        {{ include "lbproxy.valkeyChecksum" . }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      # Above LBPROXY_DRAIN_TIMEOUT, so that streams can end.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 10 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: {{ $name }} }
      {{- range $key, $value := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- with $value }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: lbproxy
          image: {{ .Values.image }}
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
            {{- range $variable, $value := $settings }}
            - name: {{ $variable }}
              value: {{ quote $value }}
            {{- end }}
            {{- if and $runsValkey (not $hasValkeySecret) }}
            - name: LBPROXY_REDIS_URL # Named here, so that no pod starts without it.
              valueFrom:
                secretKeyRef: { name: {{ .Values.secret.name }}, key: LBPROXY_REDIS_URL }
            {{- end }}
            {{- range .Values.secret.files }}
            - name: {{ . }}_FILE
              value: /etc/lbproxy/{{ . }}
            - { name: {{ . }}, value: "" } # Hides the one from envFrom.
            {{- end }}
            {{- range $file, $_ := $files }}
            - name: LBPROXY_{{ upper $file }}_FILE
              value: /etc/lbproxy/{{ $file }}.toml
            {{- end }}
            {{- if .Values.tlsSecret }}
            - name: LBPROXY_TLS_CERT_FILE
              value: /etc/lbproxy/tls.crt
            - name: LBPROXY_TLS_KEY_FILE
              value: /etc/lbproxy/tls.key
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          envFrom:
            {{- if $hasValkeySecret }}
            # First, so that an LBPROXY_REDIS_URL in your own Secret wins.
            - secretRef: { name: {{ $name }}-valkey }
            {{- end }}
            - secretRef: { name: {{ .Values.secret.name }} }
          volumeMounts:
            - { name: files, mountPath: /etc/lbproxy, readOnly: true }
          ports:
            - { name: http, containerPort: 8080 }
            - { name: metrics, containerPort: {{ $settings.LBPROXY_METRICS_PORT }} }
          startupProbe:
            httpGet: { path: /health, port: http, scheme: {{ $scheme }} }
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /ready, port: http, scheme: {{ $scheme }} }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /health, port: http, scheme: {{ $scheme }} }
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes:
        - name: files
          projected:
            sources:
              {{- with .Values.secret.files }}
              # Without the Secret, or one of these entries, the pod does not start.
              - secret:
                  name: {{ $.Values.secret.name }}
                  items:
                    {{- range . }}
                    - { key: {{ . }}, path: {{ . }} }
                    {{- end }}
              {{- end }}
              {{- if $files }}
              - configMap: { name: {{ $name }} }
              {{- end }}
              {{- with .Values.tlsSecret }}
              - secret: { name: {{ . }} }
              {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: { app: {{ $name }} }
spec:
  selector: { app: {{ $name }} }
  ports:
    - { name: http, port: 8080, targetPort: http }
    {{- if .Values.serviceMonitor.enabled }}
    - { name: metrics, port: {{ $settings.LBPROXY_METRICS_PORT }}, targetPort: metrics }
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
spec:
  maxUnavailable: 1
  # With no backend up, no pod is ready, and that must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app: {{ $name }} }
{{- if $files }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
data:
  {{- range $file, $text := $files }}
  {{ $file }}.toml: {{ quote $text }}
  {{- end }}
{{- end }}
