"""Faults to plant in the engine. Each takes a `MonkeyPatch` and a family, and returns the words that name it."""

from trl_speech.engine.network import Network
from trl_speech.models import Family
from trl_speech.models.head import LogitScaling


def wrong_scale(patch, kind):
    patch.setattr(kind, "logit_scaling", property(lambda _: LogitScaling(1.25), lambda *_: None), raising=False)
    return "log-probabilities"


def shifted_positions(patch, kind):
    decode = Network._decode
    patch.setattr(Network, "_decode", lambda net, x, at, plan: decode(net, x, at + (at > 20), plan))
    return "positions"


def dropped_clip(patch, kind):
    features = kind.features
    patch.setattr(kind, "features", lambda family, samples: features(family, 0 * samples))
    return "audio embeddings"


def lost_token(patch, kind):
    expand = kind.expand
    patch.setattr(kind, "expand", lambda *args: expand(*args)[1:])
    return "other tokens"


def crash(patch, kind):
    patch.setattr(kind, "encode", Family.encode)
    return "cannot run it"


FAULTS = [wrong_scale, shifted_positions, dropped_clip, lost_token, crash]
