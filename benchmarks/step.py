"""Time a training step beside the plain loop, in one run.

    python -m benchmarks.step grpo                      # whisper-tiny + SmolLM2-135M, float32, on the CPU
    python -m benchmarks.step parabridge                # or distill, sft or dpo
    python -m benchmarks.step grpo --seconds 1 25       # mixed clip lengths
    python -m benchmarks.step grpo --workload transcripts --sides ours no-drafts      # what one technique is worth
    python -m benchmarks.step grpo --model 7b --rows 4 --seconds 10 --new_tokens 128      # one GPU, no download

Both sides get the same model, LoRA, optimizer, clips, micro-batches and checkpointing. In the `random` workload every
reply runs to full length. The others are described in workloads.py, and their model is warmed up on first use. A time
is the median step after the warm-up or, where steps differ by what is sampled, the mean. Memory is the peak of a fresh
process, or of the GPU's allocator.
"""

import argparse
import gc
import itertools
import multiprocessing
import resource
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoProcessor, PrinterCallback, Qwen2AudioForConditionalGeneration, TrainerCallback

import trl_speech
from benchmarks import plain, workloads
from tests import tiny
from trl_speech.data.clips import load_audio, pack_clip
from trl_speech.models import Generic

SCAFFOLD = "Heed the voice, and fit your reply to who is speaking."
TRAINERS = {
    **{"grpo": "CrossAcousticGRPOTrainer", "distill": "CrossAcousticDistillationTrainer"},
    **{"parabridge": "ParaBridgeTrainer", "sft": "SpeechSFTTrainer", "dpo": "SpeechDPOTrainer"},
}
# Our step with one technique taken out: what to replace, and with what. Without the tree there are no drafts either.
WITHOUT = {
    "no-skipping": {"trainers.bridge.grpo.GRPOBridge._only_advantages_teach": False},
    "no-drafts": {"trainers.bridge.rollouts.RolloutTrainer._drafters": lambda *_: {}},
    "no-tree": {"engine.decoding.loop._as_tree": lambda *_: False},
    "no-onednn": {"models.onednn._AVAILABLE": False},
    "no-overlap": {"trainers.bridge.pacing.PacedTrainer._reads_ahead": False, "judge.client.Judge.is_server": False},
    # The same model on the paths that a model with no adapter of its own takes.
    "generic": {"models.loading.family_of": lambda _: Generic},
    "slow": {"models.loading.plan_obstacle": lambda _: "the benchmark asks for it"},
}
QWEN2_AUDIO_7B = {
    "text": {
        **{"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32},
        **{"num_key_value_heads": 32, "vocab_size": 156032, "max_position_embeddings": 8192, "initializer_range": 0.02},
    },
    "audio": {"d_model": 1280, "encoder_layers": 32, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120},
}
# With one token a byte, this gives about as many tokens of text as Qwen2-Audio's own template and tokenizer.
SHORT_TEMPLATE = (
    "<|im_start|>s\nBe kind<|im_end|>\n{% for m in messages %}<|im_start|>u\n{% for p in m.content %}"
    "{{ p.text[::4] if p.type == 'text' else 'A 1: <|audio_bos|><|AUDIO|><|audio_eos|>\n' }}{% endfor %}<|im_end|>\n"
    "{% endfor %}<|im_start|>a\n"
)


def save(options):
    with tempfile.TemporaryDirectory(dir=options.folder.parent) as scratch:
        folder = Path(scratch, "model")
        parts = ("openai/whisper-tiny", "HuggingFaceTB/SmolLM2-135M-Instruct")
        if options.model == "wide":  # a tiny decoder with a real vocabulary, to show what the vocabulary costs
            tiny.tiny_checkpoint(folder, text={**tiny.TEXT, "vocab_size": 152_000})
        elif options.workload == "random":
            trl_speech.compose_speech_model(*parts, folder, decoder_layers=options.layers)
        else:
            model, processor = trl_speech.compose_speech_model(*parts, decoder_layers=options.layers)
            workloads.warm_up(model, processor, folder, options.seconds[0])
        folder.rename(options.folder)


def build(name, folder=None):
    if name != "7b":
        return Qwen2AudioForConditionalGeneration.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    with torch.device("cuda"):
        model, processor = tiny.qwen2_audio(**QWEN2_AUDIO_7B, dtype=torch.bfloat16)
    processor.chat_template = SHORT_TEMPLATE
    return model, processor


def given_replies(options):
    """With its turn's ending, each has `new_tokens` tokens in the small model."""
    chosen, rejected = (" ".join([word] * (options.new_tokens - 2)) for word in ("yes", "no"))
    return {"sft": {"reference": chosen}, "dpo": {"chosen": chosen, "rejected": rejected}}.get(options.method, {})


def make_rows(options, folder):
    """Enough for every step. Only CA-GRPO and distillation take a clip's views as one row."""
    steps = options.warm_up + options.steps
    if options.workload != "random":
        return workloads.rows(
            folder, options.seconds[0], options.views, options.rows * steps, options.workload == "virba"
        )
    seconds = itertools.cycle(options.seconds)
    clips = [pack_clip(tiny.noise(next(seconds), seed)) for seed in range(options.rows * options.views)]
    size = options.views if options.method in ("grpo", "distill") else 1
    return Dataset.from_list(
        [{"views": clips[i : i + size], **given_replies(options)} for i in range(0, len(clips), size)]
    )


class Clock(TrainerCallback):
    def __init__(self, read=time.perf_counter):
        self.read, self.ticks = read, []

    def on_step_end(self, *args, **kwargs):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ticks.append(self.read())

    on_train_begin = on_step_end


def run_ours(options, model, processor, lora, rows, rewards, clock, folder):
    """Train, and return what is worth saying of the timed steps."""
    gpu, replies = (
        options.model == "7b",
        options.rows * options.views * (options.samples if options.method == "grpo" else 1),
    )
    settings = {
        "max_steps": options.warm_up + options.steps,
        "per_device_train_batch_size": min(options.micro_batch, replies)
        // (options.views if options.method == "distill" else 1),
        "gradient_accumulation_steps": max(1, replies // options.micro_batch),
        **{"bf16": gpu, "use_cpu": not gpu, "activation_checkpointing": options.checkpointing, "logging_steps": 1},
        **{"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "log_level": "error"},
    }
    sampling = {"max_completion_length": options.new_tokens, "temperature": options.temperature}
    sampling["generation_kwargs"] = {"min_new_tokens": options.min_new_tokens}
    group = {"num_views": options.views, "num_generations": options.views * options.samples}
    settings |= {
        "grpo": {**sampling, **group, "beta": options.beta, "sft_weight": 0.0, "reward_weights": rewards[1]},
        "distill": {**sampling, "num_views": options.views},
        "parabridge": {**sampling, "scaffold": SCAFFOLD},
    }.get(options.method, {})
    kind = getattr(trl_speech, TRAINERS[options.method])
    shared = {"model": model, "processing_class": processor, "peft_config": lora, "callbacks": [clock]}
    shared |= {"reward_funcs": rewards[0]} if options.method == "grpo" else {}
    trainer = kind(args=kind.config_class(Path(folder, "run"), **settings), train_dataset=rows, **shared)
    trainer.remove_callback(PrinterCallback)
    groups = []

    class Keeper(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if options.workload != "random" and state.global_step > options.warm_up:
                drawn = [reply for batch in trainer._buffered_inputs for reply in batch.replies]
                groups.extend(drawn[part] for part in plain.micro_batches(replies, replies // options.rows))

    trainer.add_callback(Keeper())
    trainer.train()
    logs = trainer.state.log_history[options.warm_up : -1]
    times = {name[5:]: statistics.mean(log[name] for log in logs) for name in logs[0] if name.startswith("time/")}
    waiting = (times["data"] + times.get("rewards", 0)) / sum(times.values())
    phases = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in times.items())
    remarks = [f"{phases}: the model waits for {waiting:.1%}"]
    remarks.append(f"{type(trainer.family).__name__}, on the {'slow' if trainer.family.slow_path else 'fast'} path")
    if groups:
        remarks.append(workloads.agreement(groups))
    elif "sampling" in times:
        remarks.append(
            f"sampling takes {1000 * times['sampling'] / options.new_tokens:.1f} ms a token, prefill included"
        )
    return remarks


def run_plain(options, model, processor, lora, rows, rewards, clock, folder):
    lora.target_modules = r".*language_model.*_proj"
    model = get_peft_model(model, lora)
    if options.checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-6, fused=True)
    clock.on_train_begin()
    for step in range(options.warm_up + (options.plain_steps or options.steps)):
        chosen = rows if options.workload == "random" else rows.skip(step * options.rows).take(options.rows)
        # Two samples a view are enough to warm up on.
        samples = options.samples if step >= options.warm_up or options.model == "7b" else min(2, options.samples)
        plain_backward(options, model, processor, chosen.to_list(), rewards, samples)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.on_step_end()
    return []


def plain_backward(options, model, processor, rows, rewards, samples):
    views = [{**row, "group_id": g, "view_id": v} for g, row in enumerate(rows) for v in range(len(row["views"]))]
    clips = [load_audio(view["views"][view["view_id"]]) for view in views]

    def encode(*before):
        after = [[{"type": "text", "text": view["prompt"]}] if "prompt" in view else [] for view in views]
        turns = [[{"role": "user", "content": [*before, {"type": "audio"}, *text]}] for text in after]
        return plain.encode(processor, turns, clips, model.device)

    batch, size = encode(), options.micro_batch
    if replies := given_replies(options):
        ids = [processor.tokenizer.encode(text + "<|im_end|>\n") for text in replies.values()]
        backward = plain.sft_backward if options.method == "sft" else plain.dpo_backward
        return backward(model, batch, *(torch.tensor([each] * len(clips), device=model.device) for each in ids), size)
    if options.method == "grpo":
        batch = {name: value.repeat_interleave(samples, 0) for name, value in batch.items()}
    completions, mask = plain.generate(model, batch, options.new_tokens, options.temperature, options.min_new_tokens)
    if options.method == "parabridge":
        scaffolded = encode({"type": "text", "text": SCAFFOLD + "\n"})
        return plain.parabridge_backward(model, batch, scaffolded, completions, size, options.temperature)
    if options.method == "distill":
        clean = {name: value[:: options.views].repeat_interleave(options.views, 0) for name, value in batch.items()}
        return plain.distillation_backward(model, batch, clean, completions, size, mask, options.temperature)
    ids = [row[real].tolist() for row, real in zip(completions, mask, strict=True)]
    texts = processor.tokenizer.batch_decode(ids, skip_special_tokens=True)
    totals = workloads.score(*rewards, [view for view in views for _ in range(samples)], texts, ids)
    totals = torch.tensor(totals, device=model.device).view(len(rows), -1)
    return plain.grpo_backward(model, batch, completions, totals, size, options.beta, mask)


def measure(side, options):
    """Seconds for each step, peak gigabytes, and remarks."""
    if gpu := options.model == "7b":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    (model, processor), clock = build(options.model, options.folder), Clock(getattr(time, options.clock))
    lora, passes = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"), []
    if options.workload != "random":  # only sampling calls the head without a gradient and with the adapter on
        layer = model.model.language_model.layers[0].self_attn
        model.lm_head.register_forward_pre_hook(
            lambda *_: passes.append(
                len(clock.ticks) > options.warm_up and not (torch.is_grad_enabled() or layer.q_proj.disable_adapters)
            )
        )
    with ExitStack() as stack:
        for name, value in WITHOUT.get(side, {}).items():
            stack.enter_context(patch(f"trl_speech.{name}", value))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        rows, rewards = make_rows(options, folder), stack.enter_context(workloads.rewards(options.workload))
        remarks = (run_plain if side == "plain" else run_ours)(
            options, model, processor, lora, rows, rewards, clock, folder
        )
    times = [after - before for before, after in itertools.pairwise(clock.ticks[options.warm_up :])]
    peak = torch.cuda.max_memory_allocated() if gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return times, peak / 1e9, remarks + [f"{sum(passes) / len(times):.1f} decoding passes a step"] * bool(passes)


def in_fresh_process(function, *args):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("method", choices=TRAINERS)
    parser.add_argument("--workload", choices=["random", "transcripts", "virba"], default="random")
    parser.add_argument("--model", choices=["small", "wide", "7b"], default="small")
    parser.add_argument("--seconds", type=float, nargs="+", default=[5.0])
    parser.add_argument("--sides", nargs="+", choices=["ours", "plain", *WITHOUT], default=["ours", "plain"])
    parser.add_argument("--layers", type=int, help="keep only this many of the small model's 30 decoder layers")
    parser.add_argument("--warm_up", type=int, default=1, help="steps that are not timed")
    parser.add_argument("--plain_steps", type=int, help="time fewer of the plain loop's steps, which all cost the same")
    parser.add_argument("--temperature", type=float, help="by default the trainer's own")
    parser.add_argument("--clock", choices=["perf_counter", "process_time"], default="perf_counter")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/trl_speech/benchmarks", help="for models")
    parser.add_argument("--checkpointing", action="store_true")
    for name, default in {"rows": 1, "views": 4, "samples": 4, "new_tokens": 32, "micro_batch": 16, "steps": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args(argv)
    learnt = options.workload != "random"
    if learnt and (options.model != "small" or options.method not in ("grpo", "distill")):
        parser.error(f"--workload {options.workload} is for grpo and distill, on the small model")
    options.temperature = options.temperature or (1.2 if options.method == "parabridge" else 1.0)
    options.beta = 0.0 if options.workload == "transcripts" else 0.05
    options.min_new_tokens = 0 if learnt else options.new_tokens
    name = f"{'warmed' if learnt else options.model}-{options.layers or 30}-layers"
    options.folder = options.cache / (f"{name}-{options.seconds[0]:g}s" if learnt else name)
    return options


def main(argv=None):
    options, results = parse(argv), {}
    gpu = options.model == "7b"
    print(vars(options), torch.cuda.get_device_name() if gpu else f"{torch.get_num_threads()} threads")
    if not gpu and not options.folder.exists():
        options.cache.mkdir(parents=True, exist_ok=True)
        in_fresh_process(save, options)
    for side in options.sides:
        times, peak, remarks = measure(side, options) if gpu else in_fresh_process(measure, side, options)
        results[side] = (statistics.median if options.workload == "random" else statistics.mean)(times), peak
        print(f"{side}: {results[side][0]:.2f} s a step ({min(times):.2f} to {max(times):.2f}), {peak:.2f} GB")
        print("".join(f"  {remark}\n" for remark in remarks), end="", flush=True)
    for side, (seconds, peak) in results.items() if "ours" in results else ():
        if side != "ours":
            our_seconds, our_peak = results["ours"]
            print(f"{seconds / our_seconds:.2f}x as fast as {side}, in {our_peak / peak:.2f} of the memory")
    for side in ("generic", "slow") if "plain" in results else ():
        if side in results:
            print(f"{side}: {results['plain'][0] / results[side][0]:.2f}x as fast as plain")


if __name__ == "__main__":
    main()
