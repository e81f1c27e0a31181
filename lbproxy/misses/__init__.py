"""Gives every uncached prompt token a cause. docs/cache-misses.md is the operator's view.

A prompt falls into four stretches, from its start:

    sent to this backend before      evicted
    sent only to another cache       moved, or reset if that cache has been emptied since
    sent before, after other text    changed
    the rest                         new

A backend finds a prefix of the prompt, so what it did not find is the end of that list.

    causes.py     measures the stretches at the placement, and divides the tokens at the end
    changes.py    finds the changed stretch, from the hashes in `vllm/outline.py`
    totals.py     sums them over requests
    advice.py     puts the largest cause and its cure into words

Nothing here does I/O, so the simulator runs the same code.
"""
