"""The CUDA backend: compiles gpu/*.cu through PyCUDA, and launches them. PyCUDA is imported on first use."""
