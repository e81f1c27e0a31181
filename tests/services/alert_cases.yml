# For `promtool test rules`. Each fault has a healthy twin, which must stay quiet.
rule_files: [../../config/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="lbproxy", instance="dead"}', values: 0x40 }
      - { series: 'up{job="pods", instance="never-up", app="lbproxy"}', values: 0x40 }
      - { series: 'up{job="pods", instance="died"}', values: 1x5 0x35 }
      - { series: 'lbproxy_ring_steps_count{job="pods", instance="died"}', values: 0x5 }
      - { series: 'up{job="pods", instance="another-program"}', values: 0x40 }
      - { series: 'up{job="pods", instance="a-third-program"}', values: 1x40 }
      - { series: 'up{job="pods", instance="empty"}', values: 1x40 }
      - { series: 'lbproxy_ring_steps_count{job="pods", instance="empty"}', values: 1x40 }
      - { series: 'up{job="pods", instance="cut-off"}', values: 1x40 }
      - { series: 'lbproxy_ring_steps_count{job="pods", instance="cut-off"}', values: 1x40 }
      - { series: 'up{job="pods", instance="fine"}', values: 1x40 }
      - { series: 'lbproxy_ring_steps_count{job="pods", instance="fine"}', values: 1x40 }
      - { series: 'up{job="pods", instance="paused"}', values: 1x40 }
      - { series: 'lbproxy_ring_steps_count{job="pods", instance="paused"}', values: 1x40 }
      - { series: 'lbproxy_backend_up{job="pods", instance="cut-off", backend="a"}', values: 0x40 }
      - { series: 'lbproxy_backend_up{job="pods", instance="fine", backend="a"}', values: 1x40 }
      - { series: 'lbproxy_backend_up{job="pods", instance="fine", backend="b"}', values: 0x40 }
      - { series: 'lbproxy_backend_on_hold{job="pods", instance="paused", backend="a"}', values: 1x40 }
      - { series: 'lbproxy_broken_answers_total{model="failing"}', values: 0+3x40 }
      - { series: 'lbproxy_broken_answers_total{model="fine"}', values: 4x40 }
      - { series: 'lbproxy_requests_total{model="failing", status="200"}', values: 0+90x40 }
      - { series: 'lbproxy_requests_total{model="failing", status="502"}', values: 0+10x40 }
      - { series: 'lbproxy_requests_total{model="fine", status="400"}', values: 0+99x40 }
      - { series: 'lbproxy_requests_total{model="fine", status="502"}', values: 0+1x40 }
      - { series: 'lbproxy_errors_total{error="queue_full"}', values: 0+5x40 }
      - { series: 'lbproxy_errors_total{error="queue_timeout"}', values: 7x40 }
      - { series: 'lbproxy_errors_total{error="client_left"}', values: 0+5x40 }
      - { series: 'lbproxy_working_set_ratio{model="failing"}', values: 0.9x40 }
      - { series: 'lbproxy_working_set_ratio{model="fine"}', values: 0.6x37 1.5 0.6x2 }
      - { series: 'lbproxy_ttft_seconds_bucket{le="10.0"}', values: 0+100x20 2050+50x19 }
      - { series: 'lbproxy_ttft_seconds_bucket{le="30.0"}', values: 0+100x40 }
      - { series: 'lbproxy_ttft_seconds_bucket{le="+Inf"}', values: 0+100x40 }
      - { series: 'lbproxy_backend_predicted_cached_tokens_total{backend="cold"}', values: 0+60000x40 }
      - { series: 'lbproxy_backend_reported_cached_tokens_total{backend="cold"}', values: 0+600x40 }
      - { series: 'lbproxy_backend_predicted_cached_tokens_total{backend="warm"}', values: 0+60000x40 }
      - { series: 'lbproxy_backend_reported_cached_tokens_total{backend="warm"}', values: 0+50000x40 }
      - { series: 'lbproxy_backend_predicted_cached_tokens_total{backend="idle"}', values: 0+60x40 }
      - { series: 'lbproxy_backend_reported_cached_tokens_total{backend="idle"}', values: 0x40 }
      - { series: 'lbproxy_reload_failed{file="tenants_file"}', values: 0x20 1x20 }
      - { series: 'lbproxy_reload_failed{file="models_file"}', values: 1x20 0x20 }
    promql_expr_test:
      - expr: ALERTS{alertname="LbproxySlowFirstToken"}
        eval_time: 20m
        exp_samples: []
      - expr: sum without (alertstate, severity, job, app) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="LbproxyDown", instance="dead"}', value: 1 }
          - { labels: '{alertname="LbproxyDown", instance="never-up"}', value: 1 }
          - { labels: '{alertname="LbproxyDown", instance="died"}', value: 1 }
          - { labels: '{alertname="LbproxyBrokenAnswers", model="failing"}', value: 1 }
          - { labels: '{alertname="LbproxyNoBackend", instance="empty"}', value: 1 }
          - { labels: '{alertname="LbproxyNoBackend", instance="cut-off"}', value: 1 }
          - { labels: '{alertname="LbproxyBackendDown", backend="b"}', value: 1 }
          - { labels: '{alertname="LbproxyServerErrors", model="failing"}', value: 1 }
          - { labels: '{alertname="LbproxyShedding", error="queue_full"}', value: 1 }
          - { labels: '{alertname="LbproxyCacheCliff", model="failing"}', value: 1 }
          - { labels: '{alertname="LbproxyReloadFailed", file="tenants_file"}', value: 1 }
          - { labels: '{alertname="LbproxySlowFirstToken"}', value: 1 }
          - { labels: '{alertname="LbproxyCacheMisses", backend="cold"}', value: 1 }
