# Llama-3-8B trains within memory on one node of H100s. Does its checkpoint fit too?
version: 1
model: llama-3-8b
cluster: {device: h100-80gb, ranks: 8, host_memory: 256 GiB}
training: {precision: bf16-master, recompute: full}
sharding:
  framework: torch-zero
  options: {gradient_as_bucket_view: true}
checkpoint: {mode: consolidated}
