"""`trl-speech parabridge`: teach a model to act on what it hears in the voice."""

from dataclasses import dataclass
from typing import Any

from ..data.scaffolds import CUE_CARRIERS
from .training import DataArguments, parse, train


@dataclass
class CuedData(DataArguments):
    """Data in which any row that gets the scaffold may hold a cue, which augmentation has to leave alone."""

    def augmentation(self, args: Any) -> dict[str, Any]:
        return {"cue_carrier": CUE_CARRIERS.get(args.scaffold, args.cue_carrier), "all_cued": bool(args.scaffold)}


def main(argv: list[str]) -> None:
    data, model, args = parse("parabridge", argv, data_class=CuedData)
    from ..trainers.parabridge import ParaBridgeTrainer

    train(ParaBridgeTrainer, data, model, args)
