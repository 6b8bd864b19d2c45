"""Read and change an optimizer between steps: metrics, the summary and `replace`."""
