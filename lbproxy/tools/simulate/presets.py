"""The servers that `lbproxy simulate --engine` offers. docs/simulator.md has their errors."""

from lbproxy.tools.simulate.engine import EngineSpec

# Qwen3-Coder-30B-A3B-FP8 on two H100s. `python benchmarks/calibrate.py --fit` gives the first three
# costs. The others are estimates: 3.3 billion active parameters, and 48 KiB a token over PCIe 5.
H100 = EngineSpec(
    cache_tokens=2_237_040,
    step_seconds=0.0049,
    context_token_seconds=21e-9,
    attention_seconds=0.38e-9,
    token_seconds=12e-6,
    offload_token_seconds=1e-6,
)

PRESETS = {
    "8b": EngineSpec(),
    # The same, for a model with small keys and values: more tokens fit, and each is read sooner.
    "8b-long": EngineSpec(H100.cache_tokens, context_token_seconds=15e-9),
    "h100": H100,
}
