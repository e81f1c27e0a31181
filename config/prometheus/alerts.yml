groups:
  - name: lbproxy
    rules:
      # A replica is known by its job, by its pod's label, or by what it has served in the last day.
      - alert: LbproxyDown
        expr: >
          up{job="lbproxy"} == 0 or up{app="lbproxy"} == 0
          or (up == 0 and on (job, instance) last_over_time(lbproxy_ring_steps_count[1d]))
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      # Also fires for an empty fleet, which has no series. Delete it if you scale to zero.
      - alert: LbproxyNoBackend
        expr: >
          (up == 1 and on (job, instance) lbproxy_ring_steps_count)
          unless on (job, instance) (lbproxy_backend_up == 1 or lbproxy_backend_on_hold == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has no backend that takes requests."

      - alert: LbproxyBackendDown
        expr: max by (backend) (lbproxy_backend_up) == 0 unless on (backend) lbproxy_backend_on_hold == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.backend }} takes no requests. The dashboard at /admin/ says why."

      - alert: LbproxyServerErrors
        expr: >
          sum by (model) (rate(lbproxy_requests_total{status=~"5.."}[5m]))
          / sum by (model) (rate(lbproxy_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} get a 5xx."

      # Their status is 200, so the alert above does not see them.
      - alert: LbproxyBrokenAnswers
        expr: >
          sum by (model) (rate(lbproxy_broken_answers_total[5m]))
          / sum by (model) (rate(lbproxy_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of answers from {{ $labels.model }} break off."

      - alert: LbproxyShedding
        expr: sum by (error) (rate(lbproxy_errors_total{error=~"queue_full|queue_timeout|buffer_full"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Requests are refused with {{ $labels.error }}. The fleet is too small for the load."

      - alert: LbproxyReloadFailed
        expr: max by (file) (lbproxy_reload_failed) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.file }} is bad, so its last good content is in use, and a restart would fail. The dashboard at /admin/ has the fault."

      # Real fleets start to lose conversations before their caches are quite full.
      - alert: LbproxyCacheCliff
        expr: max by (model) (avg_over_time(lbproxy_working_set_ratio[5m])) > 0.8
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Live conversations need {{ $value | humanizePercentage }} of the caches of {{ $labels.model }}. Past 100% they take turns."

      - alert: LbproxySlowFirstToken
        expr: histogram_quantile(0.95, sum by (le) (rate(lbproxy_ttft_seconds_bucket[5m]))) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One stream in twenty waits over 10 s for its first token."

      # Only while the proxy expects many hits: traffic that shares no prefixes is no fault.
      - alert: LbproxyCacheMisses
        expr: >
          max by (backend) (rate(lbproxy_backend_reported_cached_tokens_total[15m]))
          < 0.5 * (sum by (backend) (rate(lbproxy_backend_predicted_cached_tokens_total[15m])) > 100)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.backend }} finds under half of the expected tokens in its cache. Run lbproxy check."
