"""What lbproxy knows of vLLM's wire formats. No I/O."""
