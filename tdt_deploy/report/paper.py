"""From Ren et al., "Exploring Temporal Dynamics in Event-based Eye Tracker" (2025)."""

LATENCY_MS = 1.79
HARDWARE = "RTX 4090"
# The full model on the 3ET+ test set.
SHARE_WITHIN_PX = {1: 0.391, 3: 0.912, 5: 0.972, 10: 0.992}
MEAN_PX = 1.62

LATENCY_NOTE = (
    f"The paper's {LATENCY_MS} ms is a reference from other hardware ({HARDWARE}), and the paper "
    "does not say whether it is per window or per frame. No speed-up is taken against it."
)
ACCURACY_NOTE = "The paper's accuracy is a reference: its own weights, on the whole 3ET+ test set."
