# Is a second node worth having, when only 25 Gbit/s Ethernet joins them?
# Ask with: zsim compare scenarios/slow-network.yaml --vary cluster.ranks=8,16
version: 1
model: qwen2.5-0.5b
cluster:
  device: a100-40gb
  ranks: 16
  inter_node: {bandwidth: 25 Gbit/s}
training: {accumulation: 8}
sharding:
  framework: deepspeed
  options:
    bf16: {enabled: true}
    zero_optimization: {stage: 2, overlap_comm: true}
