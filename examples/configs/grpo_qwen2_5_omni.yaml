# accelerate launch --num_processes 8 -m trl_speech grpo --config examples/configs/grpo_qwen2_5_omni.yaml \
#     --dataset_name views/train.jsonl --judge_model NAME --judge_base_url http://localhost:8000/v1
# VIRBA's cross-acoustic GRPO, on the adapter from sft_qwen2_5_omni.yaml. It has not been run on the released weights.
# For a model that will speak, add --system with its own system prompt, which docs/models.md gives.
model_name_or_path: qwen2.5-omni-warmup
output_dir: qwen2.5-omni-virba

# From the paper.
reward_funcs: [virba]
num_views: 4
num_generations: 16
learning_rate: 5.0e-6
epsilon: 0.2
beta: 0.05
sft_weight: 0.2

# Our choices.
dtype: bfloat16
per_device_train_batch_size: 16
max_completion_length: 512
