"""The runtime for NVIDIA GPUs: half precision, packed tokens and CUDA graphs."""
