# What is the fastest way to train Llama-3-8B on 64 H100s, at two million tokens a step?
# Ask with: zsim plan scenarios/plan-llama-3-8b.yaml
version: 1
model: llama-3-8b
cluster: {device: h100-80gb, ranks: 64}
training: {sequence_length: 8192, accumulation: 4}
optimizer: {clip_norm: 1.0}
sharding: fsdp
