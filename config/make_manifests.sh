#!/bin/sh
# Writes the plain manifests, from the chart with its default values, to kubernetes/ or to $1.
set -eu
config=$(dirname "$0")
for name in lbproxy rbac; do
  {
    echo "# Made from the chart by config/make_manifests.sh. docs/deploying.md says how to apply it."
    helm template lbproxy "$config/helm" --show-only "templates/$name.yaml" | grep -v -e '^# Source' -e '^$'
  } >"${1:-$config/kubernetes}/$name.yaml"
done
