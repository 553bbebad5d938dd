version: 1
cluster:
  device: {preset: a100-40gb, matmul_efficiency: 0.7, attention_efficiency: 0.3, memory_efficiency: 0.6}
  ranks_per_node: 8
  intra_node:
    bandwidth: 100 GB/s
    latency: 1 us
    efficiency: 0.5
    start_seconds: 10 us
    half_rate_bytes: 0
    switch_efficiency: 0.0
    pair_penalty: 0.0
    contention: 0.0
    tree_efficiency: 0.92
