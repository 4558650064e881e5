"""The divergence against its formula in float64, through each of its two routes."""

import pytest
import torch

from trl_speech.engine.scoring.divergence import divergence
from trl_speech.models.head import Head


def with_heads(student, weight, teacher, teacher_weight, *options):
    return divergence(student, Head(weight), teacher, Head(teacher_weight), *options)


def formula(student, weight, teacher, teacher_weight, beta, temperature):
    log_p = (student.double() @ weight.double().T / temperature).log_softmax(-1)
    log_q = (teacher.double() @ teacher_weight.double().T / temperature).log_softmax(-1)
    log_m = ((1 - beta) * log_p.exp() + beta * log_q.exp()).log()
    p_from_m, q_from_m = ((log.exp() * (log - log_m)).sum(-1) for log in (log_p, log_q))
    value = {0: q_from_m, 1: p_from_m}.get(beta, (1 - beta) * p_from_m + beta * q_from_m)
    return value, -(log_p.exp() * log_p).sum(-1)


@pytest.mark.parametrize("head_trains", [False, True])
@pytest.mark.parametrize("beta", [0, 0.1, 0.5, 1])
@pytest.mark.parametrize(("scale", "apart"), [(1, 1), (1, 0.03), (8, 8)], ids=["usual", "close", "far"])
def test_values_and_gradients(scale, apart, beta, head_trains, monkeypatch):
    monkeypatch.setattr("trl_speech.engine.scoring.divergence._CPU_LOGITS", 20_000)  # so that there are several chunks
    torch.manual_seed(0)
    weight = torch.randn(2000, 8, requires_grad=head_trains)
    student = (scale * torch.randn(35, 8)).requires_grad_()
    teacher, weighting = student.detach() + apart * torch.randn(35, 8), torch.rand(35)
    results = []
    for function in (with_heads, formula):
        value, entropy = function(student, weight, teacher, weight.detach(), beta, 1.2)
        gradients = torch.autograd.grad((value * weighting).sum(), [student, weight][: 1 + head_trains])
        results.append([value.float(), entropy.float(), *gradients])
    for ours, expected in zip(*results, strict=True):
        assert (ours - expected).abs().max() < 1e-4 * expected.abs().max()


def test_equal_models_have_no_divergence_at_all():
    states, weight = torch.randn(5, 8), torch.randn(300, 8)
    assert not with_heads(states, weight, states, weight, 0.5, 1.2)[0].any()
