"""Optimizers as users write them, which know nothing of ranks."""

import torch


def orthogonal(update, steps=4):
    x = update.mT if update.size(-2) > update.size(-1) else update
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = 1.875 * x + (0.375 * gram @ gram - 1.25 * gram) @ x
    return x.mT if update.size(-2) > update.size(-1) else x


class Base(torch.optim.Optimizer):
    """Vectors get plain SGD."""

    def __init__(self, parameters, lr=0.02, **settings):
        super().__init__(parameters, {"lr": lr})
        vars(self).update(settings)

    @torch.no_grad()
    def step(self, closure=None):
        if closure:
            with torch.enable_grad():
                closure()
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None and p.ndim < 2:
                    p.add_(p.grad, alpha=-group["lr"])
                elif p.grad is not None:
                    self.update(p, self.state[p], group["lr"])


class Muon(Base):
    orthogonal = staticmethod(orthogonal)

    def update(self, p, state, lr):
        momentum = state.setdefault("momentum", torch.zeros_like(p)).lerp_(p.grad, 0.1)
        direction = self.orthogonal(p.grad.lerp_(momentum, 0.9))
        p.mul_(1 - lr * 0.1)
        p.add_(direction.reshape(p.shape), alpha=-lr)


class CompiledMuon(Muon):
    orthogonal = staticmethod(torch.compile(orthogonal, backend="aot_eager"))


class MuonByExpert(Base):
    def update(self, p, state, lr):
        for weight, grad in zip(p.data, p.grad, strict=True) if p.ndim == 3 else [(p.data, p.grad)]:
            weight.sub_(lr * orthogonal(grad))


class MuonThatReads(Muon):
    """It assigns to .data, and decides in Python."""

    def update(self, p, state, lr):
        direction = self.orthogonal(p.grad)
        p.data = p.data - lr / max(direction.norm().item(), 1) * direction


class Shampoo(Base):
    def update(self, p, state, lr):
        grad = p.grad.flatten(1)
        if not state:
            state.update(step=0, factors=[torch.eye(size, device=p.device) for size in grad.shape])
        state["factors"][0].addmm_(grad, grad.T)
        state["factors"][1] += grad.T @ grad
        if state["step"] % 2 == 0:
            state["left"], state["right"] = map(self.inverse_root, state["factors"])
        state["step"] += 1
        p.view(grad.shape).addmm_(state["left"] @ grad, state["right"], alpha=-lr)

    def inverse_root(self, matrix):
        values, vectors = torch.linalg.eigh(matrix)
        return vectors * values**-0.25 @ vectors.T


class CarefulShampoo(Shampoo):
    """Its first try always fails."""

    def inverse_root(self, matrix):
        try:
            return torch.linalg.cholesky(-matrix)
        except torch.linalg.LinAlgError:
            return super().inverse_root(matrix)


class Soap(Base):
    """Adam in a basis that follows the gradients."""

    def update(self, p, state, lr):
        grad = p.grad.flatten(1)
        if not state:
            rows = len(grad)
            state.update(outer=torch.zeros(rows, rows, device=p.device), basis=torch.eye(rows, device=p.device))
            state.update(mean=torch.zeros_like(grad), square=torch.zeros_like(grad))
        turned = state["basis"].T @ grad
        state["mean"].mul_(0.9).add_(turned, alpha=0.1)
        state["square"].mul_(0.9).addcmul_(turned, turned, value=0.1)
        p.add_((state["basis"] @ (state["mean"] / (state["square"].sqrt() + 1e-2))).view(p.shape), alpha=-lr)
        state["outer"].lerp_(torch.tensordot(grad, grad, dims=[[1], [1]]), 0.5)
        state["basis"] = torch.linalg.qr(state["outer"] @ state["basis"] + 3 * state["basis"] + 0.1)[0]


class Mixing(Base):
    """As in Prodigy, one number from all parameters scales every update."""

    @torch.no_grad()
    def step(self):
        weights = [p for group in self.param_groups for p in group["params"]]
        directions = [orthogonal(p.grad) if p.ndim > 1 else p.grad for p in weights]
        size = torch.stack([x.norm() for x in directions]).norm()
        agreement = sum(
            torch.dot(p.grad.flatten(), x.flatten()).item() for p, x in zip(weights, directions, strict=True)
        )
        torch._foreach_add_(weights, torch._foreach_div(directions, size), alpha=-0.5 / (1 + abs(agreement)))
