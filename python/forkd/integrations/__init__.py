"""Adapters for evaluation and agent frameworks. Each needs the extra of its name."""
