#!/bin/sh
# Writes the plain manifests, from the chart, to kubernetes/ or to $1. They have its default
# values, but for Valkey's password: a generated one would be the same for everybody.
set -eu
config=$(dirname "$0")
for name in lbproxy rbac valkey; do
  {
    echo "# Made from the chart by config/make_manifests.sh. docs/deploying.md says how to apply it."
    helm template lbproxy "$config/helm" --set valkey.generatePassword=false \
      --show-only "templates/$name.yaml" | grep -v -e '^# Source' -e '^$'
  } >"${1:-$config/kubernetes}/$name.yaml"
done
