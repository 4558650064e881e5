"""From a log-mel spectrogram to codes, and from a patch of codes to one embedding of the decoder."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu
from torch.nn.utils.rnn import pad_sequence
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer, Qwen2RMSNorm, apply_rotary_pos_emb

from ..attention import sdpa
from .config import MiMoAudioConfig, MiMoAudioTokenizerConfig

Rotation = tuple[Tensor, Tensor]
_SEGMENT_FRAMES = 6000


class MiMoAudioEncoder(nn.Module):
    """The audio tokenizer's encoder, and as many of its codebooks as the model hears.

    It takes one clip a call. Padding leaks into the authors' encoder, and a code can flip on a rounding error, so in a
    batch a clip's codes would depend on its neighbours.
    """

    def __init__(self, config: MiMoAudioTokenizerConfig, codebooks: int) -> None:
        super().__init__()
        self.config, width = config, config.d_model
        self.conv1 = nn.Conv1d(config.n_mels, width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self.layers = nn.ModuleList(MiMoAudioEncoderLayer(config) for _ in range(config.encoder_layers))
        self.layer_norm = nn.LayerNorm(width)
        self.down_sample_layer = nn.Sequential(nn.Conv1d(width, width, 2, stride=2, bias=False), nn.GELU())
        self.down_sample_norm = nn.LayerNorm(width)
        self.codebooks = nn.ModuleList(_Codebook(size, width) for size in config.codebook_size[:codebooks])

    @torch.no_grad()
    def forward(self, log_mel: Tensor) -> Tensor:
        """(mel bins, frames) to (frames / 4, codebooks) codes. Autocast is off, as it is in inference."""
        weight = self.conv1.weight
        with torch.autocast(weight.device.type, enabled=False):
            residual, codes = self.states(log_mel.to(weight.device, weight.dtype)).float(), []
            for codebook in self.codebooks:
                code, residual = codebook(residual)
                codes.append(code.to(weight.device))
        return torch.stack(codes, dim=1)

    def states(self, log_mel: Tensor) -> Tensor:
        """What is quantised. A clip is cut into segments that do not see each other, but that are padded together."""
        segments = log_mel.T.split(_SEGMENT_FRAMES)
        lengths = [(len(segment) + 1) // 2 for segment in segments]
        padded = gelu(self.conv2(gelu(self.conv1(pad_sequence(list(segments), batch_first=True).mT)))).mT
        hidden = padded.flatten(0, 1)[: sum(lengths)]  # only the last segment can be short

        positions = torch.cat([torch.arange(length) for length in lengths])
        head_size = self.config.d_model // self.config.encoder_attention_heads
        rotation = _rotation(positions, head_size, self.config.rope_theta, hidden)
        skipped = torch.zeros_like(hidden)
        for number, layer in enumerate(self.layers, start=1):
            hidden = layer(hidden, rotation, lengths)
            if number == self.config.encoder_skip_layer_id:
                skipped = hidden
        hidden = self.layer_norm(hidden + skipped.to(hidden.device))

        if len(hidden) % 2:  # the authors' code fills the longest segment's last pair with zeros, and others' by repeat
            hidden = torch.cat([hidden, hidden[-1:] if len(segments) > 1 else torch.zeros_like(hidden[-1:])])
        return self.down_sample_norm(self.down_sample_layer(hidden.T).T)


class MiMoAudioEncoderLayer(nn.Module):
    def __init__(self, config: MiMoAudioTokenizerConfig) -> None:
        super().__init__()
        self.self_attn_layer_norm = nn.LayerNorm(config.d_model)
        self.self_attn = _Attention(config.d_model, config.encoder_attention_heads)
        self.final_layer_norm = nn.LayerNorm(config.d_model)
        self.fc1 = nn.Linear(config.d_model, config.encoder_ffn_dim)
        self.fc2 = nn.Linear(config.encoder_ffn_dim, config.d_model)

    def forward(self, hidden: Tensor, rotation: Rotation, lengths: list[int]) -> Tensor:
        hidden = hidden + self.self_attn(self.self_attn_layer_norm(hidden), rotation, lengths)
        return hidden + self.fc2(gelu(self.fc1(self.final_layer_norm(hidden))))


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj, self.k_proj = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.v_proj, self.out_proj = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, hidden: Tensor, rotation: Rotation, lengths: list[int]) -> Tensor:
        query, key, value = (
            part(hidden).unflatten(1, (self.heads, -1)) for part in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = apply_rotary_pos_emb(query, key, *rotation)
        segments = zip(*(part.transpose(0, 1)[None].split(lengths, dim=2) for part in (query, key, value)), strict=True)
        attended = torch.cat([sdpa(*segment) for segment in segments], dim=2)
        return self.out_proj(attended[0].transpose(0, 1).flatten(1))


class _Codebook(nn.Embedding):
    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Each state's nearest entry, and what that leaves for the next codebook."""
        entries = self.weight.float()
        codes = (entries.square().sum(1) - 2 * states @ entries.T).argmin(1)
        return codes, states - entries[codes]


class MiMoAudioPatchEncoder(nn.Module):
    """The projector. The frames of a patch attend to each other, and are then joined into one embedding."""

    def __init__(self, config: MiMoAudioConfig) -> None:
        super().__init__()
        local = config.patch_config()
        self.head_size = local.hidden_size // local.num_attention_heads
        self.rope_theta = config.text_config.rope_parameters["rope_theta"]
        self.causal = not config.input_full_attention
        self.speech_embeddings = nn.ModuleList(
            nn.Embedding(size, local.hidden_size) for size in config.speech_vocab_sizes
        )
        self.layers = nn.ModuleList(Qwen2DecoderLayer(local, index) for index in range(local.num_hidden_layers))
        self.norm = Qwen2RMSNorm(local.hidden_size, local.rms_norm_eps)
        self.speech_group_downcast = nn.Linear(
            config.group_size * local.hidden_size, config.text_config.hidden_size, False
        )

    def forward(self, patches: Tensor) -> Tensor:
        """(patches, frames, codebooks) codes to (patches, width) embeddings."""
        patches = patches.to(self.speech_group_downcast.weight.device)
        tables = zip(self.speech_embeddings, patches.unbind(2), strict=True)
        hidden = torch.stack([table(codes) for table, codes in tables]).sum(0)
        frames = patches.shape[1]
        rotation = _rotation(torch.arange(frames)[None], self.head_size, self.rope_theta, hidden)
        mask = hidden.new_full((1, 1, frames, frames), -torch.inf).triu(1) if self.causal else None
        for layer in self.layers:
            hidden = layer(hidden, attention_mask=mask, position_embeddings=rotation)
        return self.speech_group_downcast(self.norm(hidden).flatten(1))


def in_patches(codes: Tensor, group_size: int) -> Tensor:
    """A clip's (frames, codebooks) as (patches, `group_size`, codebooks). The last frame fills the last patch."""
    return torch.cat([codes, codes[-1:].expand(-len(codes) % group_size, -1)]).unflatten(0, (-1, group_size))


def _rotation(positions: Tensor, head_size: int, theta: float, like: Tensor) -> Rotation:
    """The cosines and sines of rotary position embedding, worked out in float32."""
    frequencies = 1 / theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    angles = positions[..., None] * frequencies.repeat(2)
    return angles.cos().to(like), angles.sin().to(like)
