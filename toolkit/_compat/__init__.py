"""Every use of JAX's private modules, and every difference between JAX's versions."""
