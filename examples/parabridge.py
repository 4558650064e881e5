"""ParaBridge: teach the model to act on what it hears in the voice. It needs no labels.

python examples/parabridge.py --config examples/configs/parabridge_qwen2_audio.yaml \\
    --dataset_name voices/train.jsonl
"""

from trl import ModelConfig, ScriptArguments, TrlParser, get_peft_config

from trl_speech import ParaBridgeConfig, ParaBridgeTrainer, load_speech_dataset

parser = TrlParser((ScriptArguments, ModelConfig, ParaBridgeConfig))
parser.set_defaults(dtype=None)  # the configs say bfloat16. With none, a GPU holds frozen weights as they were saved
data, model, args = parser.parse_args_and_config()
args.model_init_kwargs = {"dtype": model.dtype}

trainer = ParaBridgeTrainer(
    model=model.model_name_or_path,
    args=args,
    train_dataset=load_speech_dataset(data.dataset_name, split=data.dataset_train_split),
    peft_config=get_peft_config(model),
)
trainer.train()
trainer.save_model()
