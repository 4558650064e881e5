# accelerate launch --num_processes 8 -m trl_speech sft --config examples/configs/sft_qwen2_5_omni.yaml \
#     --dataset_name views/train.jsonl
# VIRBA's warm-up on Qwen2.5-Omni's thinker. It has not been run on the released weights.
# For a model that will speak, add --system with its own system prompt, which docs/models.md gives.
model_name_or_path: Qwen/Qwen2.5-Omni-7B
output_dir: qwen2.5-omni-warmup

# From the paper. The batch is 512 on eight devices.
max_steps: 3000
per_device_train_batch_size: 4
gradient_accumulation_steps: 16
learning_rate: 1.0e-4
lr_scheduler_type: cosine

# Our choices.
dtype: bfloat16
use_peft: true
lora_r: 64
lora_alpha: 128
lora_target_modules: all-linear
