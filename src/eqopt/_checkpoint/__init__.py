"""Save and load any tree as one safetensors file."""
