# What do 256 experts cost on 2,048 devices?
# DeepSeek-V3 as its technical report trains it on 2,048 H800s: 16 pipeline ranks, experts dealt
# over 64, ZeRO-1, fp8 products, 16-bit moments, and 15,360 sequences a step.
# 1F1B stands in for DualPipe, and full recomputation for the report's own savings. Nothing hides
# the experts' traffic, and the extra prediction head is left out, so the real step is shorter.
# Ask with: zsim run scenarios/published/deepseek-v3.yaml
# --set parallel.schedule=dualpipe-v gives DualPipeV's order, and takes minutes.
version: 1
model: deepseek-v3
cluster: {device: h800, ranks: 2048, storage: {bandwidth: 1 TB/s}} # The storage is assumed.
parallel: {pipeline: 16, expert: 64}
training:
  sequence_length: 4096
  accumulation: 120
  precision: {parameter: bf16, gradient: fp32, master: fp32, moments: bf16}
  matmul_dtype: fp8
  kernels: fused
  recompute: full
optimizer: {name: adamw, clip_norm: 1.0}
sharding: {framework: generic, stage: 1}
