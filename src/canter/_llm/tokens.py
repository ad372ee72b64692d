"""The distribution of the next token, and rows of tokens that have unlike lengths."""

import math

import torch
from torch import Tensor

from canter._errors import NonFiniteError, UsageError


def counted(name: str, value: object, most: int = 2**20) -> int:
    """A checked number of tokens, replies or the like."""
    if type(value) is not int or not 1 <= value <= most:
        raise UsageError(f"{name} must be a whole number from 1 to {most:,}, not {value!r:.40}")
    return value


def token_mask(length: Tensor, width: int) -> Tensor:
    """Which places hold a real token. Ids cannot tell, since padding is often the end token."""
    return torch.arange(width, device=length.device) < length.unsqueeze(-1)


def left_padded(tokens: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """Rows moved to the right until they all end together, and their mask."""
    width = int(length.max())
    source = torch.arange(width, device=length.device) - (width - length).unsqueeze(-1)
    return tokens.gather(-1, source.clamp(min=0)), source >= 0


def distinct(*parts: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """One row of each kind, and each row's kind. A part is some tokens and their lengths."""
    columns = [x.where(token_mask(n, x.shape[-1]), -1)[:, : int(n.max())] for x, n in parts]
    kinds, kind = torch.cat(columns, -1).unique(dim=0, return_inverse=True)
    rows = torch.arange(len(kind), device=kind.device)
    return rows.new_zeros(len(kinds)).scatter_reduce(0, kind, rows, "amax"), kind


def draw(
    logits: Tensor, top_k: int | None, top_p: float, greedy: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: a token, its log-probability, and how many tokens it was drawn from."""
    size, ids = logits.shape[-1], None
    if top_k or top_p < 1:
        logits, ids = logits.topk(min(top_k or size, size))
    choices = torch.full_like(logits[:, 0], logits.shape[-1], dtype=torch.int64)
    if top_p < 1:
        shares = logits.softmax(-1)
        kept = shares.cumsum(-1) - shares < top_p
        logits, choices = logits.where(kept, -math.inf), kept.sum(-1)
    log_probs = logits.log_softmax(-1)
    totals = log_probs.exp().cumsum(-1)
    if totals[:, -1].isnan().any():
        raise NonFiniteError("the model's logits are not finite; try a lower learning rate")
    if greedy:
        picked = logits.argmax(-1, keepdim=True)
    else:  # one random number for each row, where `multinomial` draws one for each token
        picked = torch.searchsorted(totals, (1 - torch.rand_like(totals[:, :1])) * totals[:, -1:])
    token = picked if ids is None else ids.gather(-1, picked)
    return token.squeeze(-1), log_probs.gather(-1, picked).squeeze(-1), choices


def log_prob_among(logits: Tensor, token: Tensor, choices: Tensor) -> Tensor:
    """The log-probability of `token` among so many choices: itself, and the likeliest others.

    Under the weights that drew it, those are the tokens that top-k and top-p kept. Under later
    weights the result stays finite and continuous, even if the token would now be cut off.
    """
    token = token.unsqueeze(-1)
    if (choices >= logits.shape[-1]).all():
        return logits.log_softmax(-1).gather(-1, token).squeeze(-1)
    most = min(int(choices.max()), logits.shape[-1])
    ids = logits.detach().scatter(-1, token, math.inf).topk(most).indices
    return logits.gather(-1, ids).where(token_mask(choices, most), -math.inf).log_softmax(-1)[:, 0]
