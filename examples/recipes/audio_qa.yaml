# trl-speech recipe examples/recipes/audio_qa.yaml --dataset_name questions.jsonl --output_dir answerer
# It has not been run on the released weights.
description: Audio question answering by GRPO, from questions with known answers to a report.

settings:
  dataset_name: ???  # rows such as {"audio": "a.wav", "question": "...", "choices": [...], "answer": "..."}
  model_name_or_path: Qwen/Qwen2-Audio-7B-Instruct
  model_family:
  dataset_config:
  audio_root:
  columns:
  prompt:
  test_share: 0.1
  max_completion_length: 128

stages:
  # The clips are not augmented, since added noise can change the answer to a question about sound.
  train:
    command: grpo
    model_name_or_path: $model_name_or_path
    model_family: $model_family
    <<: &shared
      dataset_name: $dataset_name
      dataset_config: $dataset_config
      audio_root: $audio_root
      columns: $columns
      prompt: $prompt
      test_share: $test_share
      max_completion_length: $max_completion_length
    reward_funcs: verifiable_reward
    num_views: 1
    num_generations: 8
    learning_rate: 1.0e-5
    num_train_epochs: 1
    gradient_accumulation_steps: 4
    use_peft: true
    lora_target_modules: all-linear
    save_steps: 100
    save_total_limit: 2

  report:
    command: eval
    model_name_or_path: [$model_name_or_path, $train]
    model_family: $model_family
    <<: *shared
