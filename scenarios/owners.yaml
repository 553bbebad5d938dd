# Who updates for how long, and whose broadcasts end the step, under three ownership maps?
# Ask with: zsim compare scenarios/owners.yaml --vary sharding.partition=greedy,round-robin,slice --out out/owners
version: 1
model: gemma-2-2b
cluster: {device: h100-80gb, ranks: 8}
training: {sequence_length: 2048}
sharding: {stage: 1}
