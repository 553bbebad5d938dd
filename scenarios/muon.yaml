# Muon needs whole matrices. How evenly can 64 ranks share them?
# Ask with: zsim partition scenarios/muon.yaml
version: 1
model: llama-3-8b
cluster: {device: h100-80gb, ranks: 64}
training: {sequence_length: 4096}
optimizer: {name: muon, clip_norm: 1.0}
sharding:
  partition:
    groups:
      muon: {strategy: balanced, weigh: update-time}
      adam: slice
