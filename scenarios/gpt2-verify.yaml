# Does a sharded update with fp16, clipping, tied weights and accumulation equal the unsharded one?
# Ask with: zsim verify scenarios/gpt2-verify.yaml
version: 1
model: gpt2
cluster: {device: v100-32gb, ranks: 4}
training: {precision: fp16-master, micro_batch: 4, accumulation: 2}
optimizer: {name: adamw, clip_norm: 1.0, groups: decay}
