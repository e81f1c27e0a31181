# docker compose up --build                        the proxy before four simulated backends
# docker compose --profile gpu up --build          adds two vLLM servers, one GPU each
# docker compose --profile monitoring up --build   adds Prometheus and Grafana
name: lbproxy

# Every backend answers to this one name, so the proxy finds whichever of them run.
x-backend: &backend
  networks:
    default:
      aliases: [backends]

x-vllm: &vllm
  <<: *backend
  profiles: [gpu]
  image: vllm/vllm-openai:${VLLM_TAG:-latest}
  command: ["${MODEL:-Qwen/Qwen2.5-1.5B-Instruct}", --enable-prompt-tokens-details]
  environment:
    HF_TOKEN: ${HF_TOKEN:-}
    VLLM_API_KEY: ${LBPROXY_BACKEND_API_KEY:-}
  ipc: host
  volumes: [models:/root/.cache/huggingface]

services:
  lbproxy:
    build: .
    env_file:
      - { path: .env, required: false } # Start from config/.env.
    environment:
      LBPROXY_BACKENDS: dns+http://backends:8000
      LBPROXY_HOST: 0.0.0.0
      LBPROXY_PORT: 8080
      LBPROXY_METRICS_PORT: 9464 # For Prometheus. It needs no key, so it is not published.
    ports: ["127.0.0.1:8080:8080"] # Set LBPROXY_API_KEYS before you open it to other hosts.
    volumes: [./config:/config:ro] # For LBPROXY_TENANTS_FILE=config/tenants.toml.
    stop_grace_period: 310s # Above LBPROXY_DRAIN_TIMEOUT, so that streams can end.
    restart: unless-stopped

  simulated:
    <<: *backend
    build: .
    command: [demo, --backend-only, --port, "8000"]
    deploy: { replicas: 4 }

  vllm-0:
    <<: *vllm
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }]

  vllm-1:
    <<: *vllm
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: [./config/prometheus:/etc/prometheus:ro]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/lbproxy.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./config/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./config/grafana/dashboards:/etc/grafana/dashboards:ro

volumes:
  models:
