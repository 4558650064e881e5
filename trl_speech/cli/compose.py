"""`trl-speech compose`: join a Whisper encoder and a chat model."""

from dataclasses import dataclass, field

from ..options import option
from .parser import Parser


@dataclass
class ComposeArguments:
    output_dir: str = field(metadata={"help": "A new or empty folder for the model."})
    encoder: str = option("openai/whisper-tiny", "A Whisper checkpoint.")
    decoder: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "A chat model.")
    seed: int = option(0, "Draws the projector.")
    decoder_layers: int | None = option(None, "Keep only the decoder's first layers, for quick trials on a CPU.")


def main(argv: list[str]) -> None:
    (args,) = Parser("compose", ComposeArguments).parse_args_and_config(argv)
    from ..models.compose import compose_speech_model

    compose_speech_model(
        args.encoder, args.decoder, args.output_dir, seed=args.seed, decoder_layers=args.decoder_layers
    )
    print(
        f"Saved to {args.output_dir}. Its projector is untrained: warm it up with `trl-speech sft --train_projector`."
    )
