"""Where backends come from: the settings, a file, DNS or Kubernetes."""
