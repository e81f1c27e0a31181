{{- if include "lbproxy.runsValkey" . }}
{{- $name := print .Release.Name "-valkey" }}
{{- $generates := .Values.valkey.generatePassword -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  replicas: 1
  # Two pods at once would divide the proxies between them. They carry on without one.
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: {{ $name }} }
  template:
    metadata:
      labels: { app: {{ $name }} }
      {{- if $generates }}
      annotations:
        {{ include "lbproxy.valkeyChecksum" . }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: { type: RuntimeDefault }
      {{- range $key, $value := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- with $value }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: valkey
          image: {{ .Values.valkey.image }}
          command: [valkey-server]
          # It only passes messages on, so it saves nothing.
          args: [--port, "6379", --requirepass, $(VALKEY_PASSWORD), --save, ""]
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: { name: {{ ternary $name .Values.secret.name $generates }}, key: VALKEY_PASSWORD }
          ports:
            - { name: valkey, containerPort: 6379 }
          readinessProbe:
            tcpSocket: { port: valkey }
            periodSeconds: 2
          livenessProbe:
            tcpSocket: { port: valkey }
          resources:
            {{- toYaml .Values.valkey.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: { app: {{ $name }} }
  ports:
    - { name: valkey, port: 6379, targetPort: valkey }
---
# Whoever can publish there can pause the fleet and load adapters, so only the proxies may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
spec:
  podSelector:
    matchLabels: { app: {{ $name }} }
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: {{ .Release.Name }} }
      ports:
        - { port: 6379 }
{{- if $generates }}
{{- $password := include "lbproxy.valkeyPassword" . }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
data:
  VALKEY_PASSWORD: {{ b64enc $password }}
  LBPROXY_REDIS_URL: {{ printf "redis://:%s@%s:6379" $password $name | b64enc }}
{{- end }}
{{- end }}
