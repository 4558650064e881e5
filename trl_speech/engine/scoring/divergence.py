"""The divergence between two models' next-token distributions, a few tokens at a time."""

import torch
from torch import Tensor
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

from ...models.head import Head
from ..prompts import Sound
from .log_probs import ForwardPass

# On a CPU, temporaries are reused only while they are small. TRL's kernel makes dozens of (tokens, 32768).
_CPU_KERNEL_TOKENS = 26
_CPU_LOGITS = 2**22
_LINEAR_FROM = 30.0  # past this log-ratio, log(m / p) grows as the log-ratio itself does, and `expm1` may overflow


class Predictions:
    """A model's next-token distributions along some replies, held as the head's input and weight, not as logits.

    It is no dataclass, so that the wrappers which search a forward's output for tensors leave these alone.
    """

    def __init__(self, states: Tensor, head: Head, heard: dict[Sound, Tensor] | None = None) -> None:
        self._factors = states, head
        self.heard = heard or {}  # each sound's embeddings in the same pass

    @classmethod
    def of(cls, forward: ForwardPass, copy_head: bool = False) -> "Predictions":
        """Set `copy_head` under FSDP, which frees the head's whole weight when the forward ends."""
        found = []

        def keep(states: Tensor, head: Head) -> Tensor:
            found.append(cls(states, head.copy() if copy_head else head, forward.heard))
            return states

        forward.network.at_head(keep, forward.states())
        return found[0]

    def divergence_of(self, student: ForwardPass, beta: float, temperature: float) -> tuple[Tensor, Tensor]:
        """`divergence` at each token of the same replies, with these predictions as the teacher's."""

        def compare(states: Tensor, head: Head) -> tuple[Tensor, Tensor]:
            return divergence(states, head, *self._factors, beta, temperature)

        return student.network.at_head(compare, student.states())


def divergence(
    student: Tensor, head: Head, teacher: Tensor, teacher_head: Head, beta: float, temperature: float
) -> tuple[Tensor, Tensor]:
    """The generalised Jensen-Shannon divergence and the student's entropy, for each of the (tokens, hidden) states.

    TRL's kernel is built for a GPU: it projects onto the vocabulary four times over. With a whole and frozen head, a
    CPU does it once.
    """
    weights = [weight for weight in (head.weight, teacher_head.weight) if weight is not None]
    on_cpu = all(weight.is_cpu for weight in weights)
    if len(weights) < 2:  # one of the two is on the slow path, and has given its logits
        return _in_one_pass(head.logits(student), Head(), teacher_head.logits(teacher), Head(), beta, temperature)
    if on_cpu and not (weights[0].requires_grad or any(hasattr(weight, "ds_id") for weight in weights)):
        return _in_one_pass(student, head.float(), teacher, teacher_head.float(), beta, temperature)
    size = _CPU_KERNEL_TOKENS if on_cpu else len(student)
    pairs = zip(student.split(size), teacher.to(student.device).split(size), strict=True)
    parts = [_by_kernel(ours, head, theirs, teacher_head, beta, temperature) for ours, theirs in pairs]
    values, entropies = zip(*parts, strict=True)
    return torch.cat(values), torch.cat(entropies)


def _by_kernel(
    student: Tensor, head: Head, teacher: Tensor, teacher_head: Head, beta: float, temperature: float
) -> tuple[Tensor, Tensor]:
    factors = student, head.weight, head.bias, teacher, teacher_head.weight, teacher_head.bias
    scalings = head.scaling.scale, head.scaling.cap, teacher_head.scaling.scale, teacher_head.scaling.cap
    return ChunkedDivergenceFunction.apply(*factors, beta, temperature, *scalings, None)


def _in_one_pass(
    student: Tensor, head: Head, teacher: Tensor, teacher_head: Head, beta: float, temperature: float
) -> tuple[Tensor, Tensor]:
    """A token's value depends on its own state alone, so its gradient is worked out with it and no logits are kept."""
    size = max(1, _CPU_LOGITS // (student.shape[1] if head.weight is None else len(head.weight)))
    # Made beforehand, since small results that lay between the large temporaries would keep those from being reused.
    value, entropy = (student.new_empty(len(student), dtype=torch.float32) for _ in range(2))
    gradient = torch.empty_like(student, dtype=torch.float32)
    with torch.no_grad(), torch.autocast(student.device.type, enabled=False):
        for start in range(0, len(student), size):
            part = slice(start, start + size)
            value[part], entropy[part], gradient[part] = _with_gradient(
                student[part], head, teacher[part].to(student.device), teacher_head, beta, temperature
            )
    return value + ((student - student.detach()) * gradient).sum(-1), entropy


def _with_gradient(
    student: Tensor, head: Head, teacher: Tensor, teacher_head: Head, beta: float, temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`p` is the student, `q` the teacher, and `m = (1 - beta) p + beta q`."""
    logits = head.logits(student)
    log_p = (logits / temperature).log_softmax(-1)
    log_q = (teacher_head.logits(teacher) / temperature).log_softmax(-1)
    p, q = log_p.exp(), log_q.exp()
    entropy, log_ratio = -_expected(p, log_p), log_q.sub_(log_p)
    if beta in (0, 1):
        # The sum of `p - q` is 0 but for the rounding of the two softmaxes, which it cancels in the result.
        gap = p - q
        value = -(_expected(p, log_ratio) + gap.sum(-1)) if beta else _expected(q, log_ratio) + gap.sum(-1)
        slope = log_ratio.add_(value[:, None]).mul_(p).neg_() if beta else gap
    else:
        # log(m / p), in a form that is exact where the two models nearly agree.
        capped = log_ratio.clamp(max=_LINEAR_FROM)
        excess = (log_ratio - capped).add_(capped.expm1_().mul_(beta).log1p_())
        own = -_expected(p, excess)
        value = (1 - beta) * own + beta * _expected(q, log_ratio.sub_(excess))
        slope = excess.add_(own[:, None]).mul_(p).mul_(beta - 1)
    if head.scaling.cap is not None:
        slope.mul_(1 - (logits / head.scaling.cap).square_())
    return value, entropy, (slope if head.weight is None else slope @ head.weight) * (head.scaling.scale / temperature)


def _expected(probabilities: Tensor, values: Tensor) -> Tensor:
    return (probabilities * values).sum(-1)
