# Does Llama-3-8B fit on 16 H100s under PyTorch's ZeroRedundancyOptimizer, and how long is a step?
version: 1
model: llama-3-8b
cluster: {device: h100-80gb, ranks: 16}
training: {sequence_length: 4096, precision: bf16-true, recompute: selective}
optimizer: {name: adamw, clip_norm: 1.0, groups: decay}
sharding:
  framework: torch-zero
  options: {gradient_as_bucket_view: true}
