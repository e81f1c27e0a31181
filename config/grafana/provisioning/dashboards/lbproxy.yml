apiVersion: 1
providers:
  - name: lbproxy
    type: file
    options:
      path: /etc/grafana/dashboards
