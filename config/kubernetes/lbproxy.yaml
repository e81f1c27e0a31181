# Apply this folder in the namespace of the vLLM pods. See docs/deploying.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lbproxy
spec:
  replicas: 1 # For more, see docs/scaling.md.
  selector:
    matchLabels: { app: lbproxy }
  template:
    metadata:
      labels: { app: lbproxy }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      serviceAccountName: lbproxy
      enableServiceLinks: false
      terminationGracePeriodSeconds: 310 # Above LBPROXY_DRAIN_TIMEOUT, so that streams can end.
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: lbproxy
          image: registry.example/lbproxy:0.1.0 # Build the Dockerfile and push it yourself.
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
            - name: LBPROXY_BACKENDS
              value: k8s://$(POD_NAMESPACE):8000?selector=app%3Dvllm
            - name: LBPROXY_LOG_FORMAT
              value: json
          envFrom:
            - secretRef: { name: lbproxy, optional: true } # LBPROXY_API_KEYS and the other keys.
          ports:
            - { name: http, containerPort: 8080 }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          resources:
            requests: { cpu: 500m, memory: 256Mi }
            limits: { memory: 2Gi } # Request bodies may take LBPROXY_MAX_BUFFER_SIZE of it.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
---
apiVersion: v1
kind: Service
metadata:
  name: lbproxy
spec:
  selector: { app: lbproxy }
  ports:
    - { name: http, port: 8080, targetPort: http }
