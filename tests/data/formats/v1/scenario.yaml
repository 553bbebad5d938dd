version: 1
model: {source: inventory.json, frozen: [norm.*]}
cluster: {calibration: calibration.yaml, ranks: 2, host_memory: 64 GiB, stragglers: {1: 1.5}}
training: {steps: 2, sequence_length: 8, accumulation: 2, precision: fp32, activation_memory: 1 KiB}
optimizer: {name: adam, implementation: foreach, clip_norm: 1.0}
sharding: {framework: generic, stage: 2, partition: map.json, options: {bucket_size: 1 MiB}}
checkpoint: {mode: async, start: one-rank, resume: host, export: gather}
