apiVersion: v2
name: lbproxy
description: A prefix-aware, load-bounded reverse proxy for fleets of vLLM servers
version: 0.1.0
appVersion: 0.1.0
