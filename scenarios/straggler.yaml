# What does one slow GPU in 512 cost Llama-3-70B under FSDP?
version: 1
model: llama-3-70b
cluster:
  device: h100-80gb
  ranks: 512
  stragglers: {77: 1.15}
training: {sequence_length: 8192, recompute: full}
optimizer: {clip_norm: 1.0}
sharding: {framework: fsdp, shard_group: 64}
checkpoint: {mode: async}
