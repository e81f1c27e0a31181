# Made from the chart by config/make_manifests.sh. docs/deploying.md says how to apply it.
---
# Whoever can publish there can pause the fleet and load adapters, so only the proxies may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lbproxy-valkey
spec:
  podSelector:
    matchLabels: { app: lbproxy-valkey }
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: lbproxy }
      ports:
        - { port: 6379 }
---
apiVersion: v1
kind: Service
metadata:
  name: lbproxy-valkey
spec:
  selector: { app: lbproxy-valkey }
  ports:
    - { name: valkey, port: 6379, targetPort: valkey }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lbproxy-valkey
spec:
  replicas: 1
  # Two pods at once would divide the proxies between them. They carry on without one.
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: lbproxy-valkey }
  template:
    metadata:
      labels: { app: lbproxy-valkey }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: valkey
          image: valkey/valkey:9.1-alpine
          command: [valkey-server]
          # It only passes messages on, so it saves nothing.
          args: [--port, "6379", --requirepass, $(VALKEY_PASSWORD), --save, ""]
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: { name: lbproxy, key: VALKEY_PASSWORD }
          ports:
            - { name: valkey, containerPort: 6379 }
          readinessProbe:
            tcpSocket: { port: valkey }
            periodSeconds: 2
          livenessProbe:
            tcpSocket: { port: valkey }
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 100m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
