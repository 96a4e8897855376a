"""Sources of pinned and GPU figures. None of them creates a CUDA context or imports a framework."""
