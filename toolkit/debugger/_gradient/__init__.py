"""The gradient with respect to any tensor."""
