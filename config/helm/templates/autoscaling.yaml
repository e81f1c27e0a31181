{{- with .Values.autoscaling }}
{{- if .enabled -}}
{{- /* This release's pods only: its name, the ReplicaSet's hash, and the pod's own suffix. */}}
{{- $pods := print $.Release.Name "-[a-z0-9]+-[a-z0-9]{5}" }}
{{- if gt (len $.Release.Name) 46 }}{{ fail "autoscaling needs a release name of at most 46 characters, or Kubernetes shortens its pods' names" }}{{ end }}
{{- $ours := printf "{namespace=%q,pod=~%q}" $.Release.Namespace $pods -}}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ .deployment }}
spec:
  scaleTargetRef: { name: {{ .deployment }} }
  minReplicaCount: {{ .min }}
  maxReplicaCount: {{ .max }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: # A pod takes its cache with it, and minutes to come back.
          stabilizationWindowSeconds: 600
          policies: [{ type: Pods, value: 1, periodSeconds: 120 }]
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ .prometheus }}
        threshold: {{ quote .requestsPerPod }}
        query: >-
          sum(lbproxy_queue_depth{{ $ours }})
          + (sum(lbproxy_cache_waiting{{ $ours }}) or vector(0))
          + (sum(lbproxy_backend_inflight{{ $ours }}) or vector(0))
    - type: prometheus
      metricType: Value # A ratio for the whole fleet, not an amount to share among pods.
      metadata:
        serverAddress: {{ .prometheus }}
        threshold: {{ quote .workingSetRatio }}
        query: max(lbproxy_working_set_ratio{{ $ours }}) or vector(0)
{{- end }}
{{- end }}
