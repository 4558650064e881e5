"""`trl-speech export`: merge an adapter, or put a trained thinker back in its Omni checkpoint."""

from dataclasses import dataclass, field

from ..options import option
from .models import FamilyArguments
from .parser import Parser


@dataclass(kw_only=True)
class ExportArguments(FamilyArguments):
    model_name_or_path: str = field(metadata={"help": "A trainer's output folder or a Hub id: an adapter or a model."})
    output_dir: str = field(metadata={"help": "A new or empty folder."})
    full_checkpoint: str | None = option(
        None, "The Omni or MiMo-Audio checkpoint with the weights that speak. By default, where training started."
    )
    thinker_only: bool = option(False, "Leave an Omni thinker without its talker.")
    dtype: str = field(
        default="float32",
        metadata={
            "help": "Of the exported weights. 16 bits halve the size, and round away the smallest updates.",
            "choices": ["float32", "bfloat16", "float16"],
        },
    )


def main(argv: list[str]) -> None:
    (args,) = Parser("export", ExportArguments).parse_args_and_config(argv)
    from ..models.export import export_model

    folder = export_model(
        args.model_name_or_path,
        args.output_dir,
        full_checkpoint=args.full_checkpoint,
        thinker_only=args.thinker_only,
        dtype=args.dtype,
        **args.loading(),
    )
    print(f"Exported to {folder}")
