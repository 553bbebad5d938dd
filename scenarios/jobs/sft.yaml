# A TRL recipe for one node:  trl sft --config sft.yaml --num_processes 8
model_name_or_path: meta-llama/Llama-3.1-8B
dtype: bfloat16
dataset_name: your-org/your-dataset
max_length: 8192
packing: true

bf16: true
per_device_train_batch_size: 4
gradient_accumulation_steps: 2
gradient_checkpointing: false
learning_rate: 2.0e-5
deepspeed: ds_config.json
output_dir: runs/sft
