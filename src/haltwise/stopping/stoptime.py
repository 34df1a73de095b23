"""The mathematics of learning to stop (Chen, Dai, Li, Gao and Song, 2020).

`losses` l is (samples, exits). A distribution q over the stop time is kept as its logarithm, of the same shape.
A prior p is a tensor of log-probabilities (exits,). The objective of one sample is

    L(q) = sum_t q(t) l_t + beta KL(q || p),

and without a prior, sum_t q(t) l_t - beta H(q): the uniform prior's objective less the constant beta log T.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.inference.errors import HaltwiseError


def widen(values: Tensor) -> Tensor:
    """Convert `values` to at least single precision, since sums of losses overflow in half."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def check_losses(losses: Tensor) -> Tensor:
    """Check that `losses` are per sample and per exit, and return them in at least single precision."""
    if not isinstance(losses, Tensor) or losses.ndim != 2:
        got = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
        raise HaltwiseError(
            f"Expected losses of shape (samples, exits), but got {got}. Build them with haltwise.losses.per_exit."
        )
    return widen(losses)


def check_beta(beta: float) -> None:
    if not 0 < beta < math.inf:
        raise HaltwiseError(f"Expected a positive beta, but got {beta}. Use a small one, say 1e-6, for a hard choice.")


def log_stop_time(logits: Tensor) -> Tensor:
    """Compute log q (samples, exits) from the logits (samples, exits - 1) of stopping at each early exit.

    q(t) = pi_t prod_{s<t} (1 - pi_s), where pi = sigmoid(logits) and the last exit always stops.
    """
    logits = widen(logits)
    return F.pad(F.logsigmoid(logits), (0, 1)) + F.pad(F.logsigmoid(-logits).cumsum(-1), (1, 0))


def log_oracle(losses: Tensor, beta: float, prior: Tensor | None = None) -> Tensor:
    """Compute log q* (samples, exits), the distribution that minimises L: q*(t) goes as p(t) exp(-l_t / beta)."""
    charged = _charged(losses, beta, prior)
    return ((charged.detach().amin(1, keepdim=True) - charged) / beta).log_softmax(1)


def joint_loss(losses: Tensor, log_q: Tensor, beta: float, prior: Tensor | None = None) -> Tensor:
    """Compute the objective L(q) for each sample (samples,)."""
    charged = _charged(losses, beta, prior)
    check_stop_time(log_q, losses)
    return (log_q.exp() * (charged + beta * log_q)).sum(1)


def oracle_loss(losses: Tensor, beta: float, prior: Tensor | None = None) -> Tensor:
    """Compute L(q*) = -beta log sum_t p(t) exp(-l_t / beta) for each sample (samples,). Its gradient in l is q*."""
    charged = _charged(losses, beta, prior)
    least = charged.detach().amin(1)
    return least - beta * ((least[:, None] - charged) / beta).logsumexp(1)


def check_stop_time(log_q: Tensor, losses: Tensor) -> None:
    if not isinstance(log_q, Tensor) or log_q.shape != losses.shape:
        got = tuple(log_q.shape) if isinstance(log_q, Tensor) else repr(log_q)
        raise HaltwiseError(
            f"Expected log q of the losses' shape {tuple(losses.shape)}, but got {got}. "
            "Get it from a policy's `log_stop_time`."
        )


def geometric_prior(exits: int, rate: float) -> Tensor:
    """Make the prior log p (exits,) that stops at each early exit with the same probability `rate`."""
    if not 0 < rate < 1:
        raise HaltwiseError(f"Expected a stopping rate strictly between 0 and 1, but got {rate}.")
    return log_stop_time(torch.full((exits - 1,), rate, dtype=torch.float64).logit())


def cost_prior(costs: Sequence[float] | Tensor, price: float, beta: float) -> Tensor:
    """Make the prior log p (exits,) that adds `price` times an exit's cost to its loss.

    p(t) goes as exp(-price c_t / beta).

    Give the objective the same `beta`.
    """
    check_beta(beta)
    return (-price * torch.as_tensor(costs, dtype=torch.float64) / beta).log_softmax(0)


def _charged(losses: Tensor, beta: float, prior: Tensor | None) -> Tensor:
    """Compute l_t - beta log p(t), a loss that turns a problem with a prior into one without."""
    losses = check_losses(losses)
    check_beta(beta)
    if prior is None:
        return losses
    if prior.shape != losses.shape[1:]:
        raise HaltwiseError(
            f"Expected a prior of {losses.shape[1]} log-probabilities, one per exit, but got shape "
            f"{tuple(prior.shape)}. After pruning, build the prior again for the exits that are kept."
        )
    return losses - (beta * prior).to(losses)
