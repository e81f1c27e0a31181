# Made from the chart by config/make_manifests.sh. docs/deploying.md says how to apply it.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lbproxy
spec:
  maxUnavailable: 1
  # With no backend up, no pod is ready, and that must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app: lbproxy }
---
apiVersion: v1
kind: Service
metadata:
  name: lbproxy
  labels: { app: lbproxy }
spec:
  selector: { app: lbproxy }
  ports:
    - { name: http, port: 8080, targetPort: http }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lbproxy
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app: lbproxy }
  template:
    metadata:
      labels: { app: lbproxy }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      serviceAccountName: lbproxy
      enableServiceLinks: false
      # Above LBPROXY_DRAIN_TIMEOUT, so that streams can end.
      terminationGracePeriodSeconds: 310
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: lbproxy }
      containers:
        - name: lbproxy
          image: registry.example/lbproxy:0.1.0
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
            - name: LBPROXY_BACKENDS
              value: "k8s://$(POD_NAMESPACE):8000?selector=app%3Dvllm"
            - name: LBPROXY_DRAIN_TIMEOUT
              value: "300"
            - name: LBPROXY_LOG_FORMAT
              value: "json"
            - name: LBPROXY_METRICS_PORT
              value: "9464"
            - name: LBPROXY_REDIS_URL # Named here, so that no pod starts without it.
              valueFrom:
                secretKeyRef: { name: lbproxy, key: LBPROXY_REDIS_URL }
            - name: LBPROXY_API_KEYS_FILE
              value: /etc/lbproxy/LBPROXY_API_KEYS
            - { name: LBPROXY_API_KEYS, value: "" } # Hides the one from envFrom.
            - name: LBPROXY_ADMIN_KEY_FILE
              value: /etc/lbproxy/LBPROXY_ADMIN_KEY
            - { name: LBPROXY_ADMIN_KEY, value: "" } # Hides the one from envFrom.
          envFrom:
            - secretRef: { name: lbproxy }
          volumeMounts:
            - { name: files, mountPath: /etc/lbproxy, readOnly: true }
          ports:
            - { name: http, containerPort: 8080 }
            - { name: metrics, containerPort: 9464 }
          startupProbe:
            httpGet: { path: /health, port: http, scheme: HTTP }
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /ready, port: http, scheme: HTTP }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /health, port: http, scheme: HTTP }
            timeoutSeconds: 5
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 500m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes:
        - name: files
          projected:
            sources:
              # Without the Secret, or one of these entries, the pod does not start.
              - secret:
                  name: lbproxy
                  items:
                    - { key: LBPROXY_API_KEYS, path: LBPROXY_API_KEYS }
                    - { key: LBPROXY_ADMIN_KEY, path: LBPROXY_ADMIN_KEY }
