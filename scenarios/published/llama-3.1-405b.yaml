# What does a step of the largest dense run take?
# Llama 3.1 405B as "The Llama 3 Herd of Models" trains it on 16,384 H100s (its table 4).
# The report takes one block from the first and from the last chunk, as zsim's dealing does.
# Megatron stands in for its own FSDP, which keeps weights whole and shards fp32 gradients;
# here gradients are whole and 16-bit, and messages between stages are not overlapped.
# Assumed: 8 chunks a rank, and one sequence per micro-batch.
# Ask with: zsim run scenarios/published/llama-3.1-405b.yaml
version: 1
model: llama-3.1-405b
cluster: {device: h100-80gb, ranks: 16384, storage: {bandwidth: 2 TB/s}}
parallel: {tensor: 8, pipeline: 16, virtual_stages: 8}
training: {sequence_length: 8192, accumulation: 16}
optimizer: {name: adamw, clip_norm: 1.0}
sharding: {framework: megatron, options: {overlap_grad_reduce: true}}
