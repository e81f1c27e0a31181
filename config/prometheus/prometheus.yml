global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: lbproxy
    static_configs:
      - targets: ["lbproxy:9464"] # One for each replica, not a load balancer before them.
