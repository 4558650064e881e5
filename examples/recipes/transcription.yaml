# trl-speech recipe examples/recipes/transcription.yaml --dataset_name speech.jsonl --output_dir transcriber
# It has not been run on the released weights.
description: Transcription that holds up in noise, from recordings with their words to a report.

settings:
  dataset_name: ???  # rows such as {"audio": "a.wav", "text": "the words"}, or a corpus such as Common Voice
  model_name_or_path: Qwen/Qwen2-Audio-7B-Instruct
  model_family:
  dataset_config:
  audio_root:
  columns:
  prompt:
  test_share: 0.1

stages:
  train:
    command: sft
    model_name_or_path: $model_name_or_path
    model_family: $model_family
    <<: &data
      dataset_name: $dataset_name
      dataset_config: $dataset_config
      audio_root: $audio_root
      columns: $columns
      prompt: $prompt
      test_share: $test_share
      augment_views: 4
    learning_rate: 1.0e-4
    lr_scheduler_type: cosine
    num_train_epochs: 2
    per_device_train_batch_size: 4
    train_audio_encoder: true
    use_peft: true
    lora_target_modules: all-linear
    save_steps: 200
    save_total_limit: 2

  report:
    command: eval
    model_name_or_path: [$model_name_or_path, $train]
    model_family: $model_family
    <<: *data
