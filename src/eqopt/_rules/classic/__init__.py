"""SGD, and the adaptive, sign-based and layer-wise rules that are not variants of Adam."""
