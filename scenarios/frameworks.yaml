# How do the frameworks differ on one model and one node?
# Ask with: zsim compare scenarios/frameworks.yaml --vary sharding.framework=generic,ddp,torch-zero,fsdp,deepspeed,megatron
version: 1
model: gemma-2-2b
cluster: {device: a100-80gb, ranks: 8}
training: {sequence_length: 2048, accumulation: 4}
optimizer: {clip_norm: 1.0, groups: decay}
