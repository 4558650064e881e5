"""How far the audio embeddings of a disturbed recording are from those of the clean one."""

from torch import Tensor
from torch.nn.functional import interpolate

_TINY = 1e-12


def feature_distance(student: Tensor, teacher: Tensor) -> Tensor:
    """The squared error between two clips' (tokens, hidden) embeddings, as a share of the teacher's mean square.

    A change of speed is even over a clip, so stretching the teacher's tokens to the student's number lines them up.
    """
    student, teacher = student.float(), teacher.detach().to(student.device).float()
    if len(teacher) != len(student):
        teacher = interpolate(teacher.T[None], len(student), mode="linear")[0].T
    return (student - teacher).square().mean() / (teacher.square().mean() + _TINY)
