"""The continual transformer: it reads an episode's train examples as one sequence, and learns in its forward pass.

Axes beside the package's: p train tokens, j the tokens of a test example's chunk.
"""

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn

from models.meta.attention import Attention, RandomFeatures, Sight, attention_loss
from models.meta.common import Episodes, MetaConfig, Outcome, example_losses, outcome, targets
from models.meta.encoders import build_encoder, encode, mlp, named

__all__ = ["ContinualTransformer"]


def sinusoids(positions: int, width: int) -> Tensor:
    angles = torch.arange(positions).double()[:, None] * 10000 ** (-torch.arange(0, width, 2).double() / width)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :width].float().contiguous()


class Layer(nn.Module):
    def __init__(self, config: MetaConfig) -> None:
        super().__init__()
        width = config.hidden_dim
        inner = config.tf_ff_dim
        norm = nn.LayerNorm if config.tf_ln else nn.Identity
        self.dropout = nn.Dropout(config.tf_dropout)
        self.attn_layer_norm = norm(width)
        self.attn_layer = Attention(config)
        self.mlp_layer_norm = norm(width)
        self.mlp_layer = nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))

    def forward(self, x: Tensor, p: int, sight: Sight, test_only: bool) -> tuple[Tensor, Tensor]:
        x = self.attn_layer_norm(x)  # as upstream: the residual starts from the normalised input
        y, log_weights = self.attn_layer(x, p, sight, test_only)
        if test_only:
            x = x[:, p:]
        x = x + self.dropout(y)
        x = x + self.dropout(self.mlp_layer(self.mlp_layer_norm(x)))
        return x, log_weights


class ContinualTransformer(nn.Module):
    def __init__(self, config: MetaConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_dim
        positions = config.tasks * (config.train_shots * (1 + config.y_len) + config.test_shots * config.y_len)
        self.pos_enc = nn.ParameterDict({"pe": nn.Parameter(sinusoids(positions, width), requires_grad=False)})
        self.x_encoder = build_encoder(config)
        self.x_proj = nn.Linear(config.features, width) if config.input_type == "image" else nn.Identity()
        if config.classifies:
            self.y_encoder = named(embedding=nn.Embedding(config.y_vocab, width))
        else:
            self.y_encoder = named(mlp=mlp(config.y_dim, width))
        self.output = nn.Linear(width, config.outputs)
        self.tf_layers = nn.ModuleList(Layer(config) for _ in range(config.tf_layers))

    def forward(self, episodes: Episodes, attn_loss: bool = False, judge: bool = True) -> Outcome:
        """`attn_loss` adds the attention losses. Without `judge`, `correct` is left out where it costs a pass."""
        config = self.config
        attach = episodes.attach

        # An example is a token for its input, followed by those of its label. A test example lacks the last of these.
        train_x, test_x = map(self.x_proj, encode(self.x_encoder, episodes.train_x, episodes.test_x))
        train_targets, test_targets = targets(episodes, config)
        if config.classifies:
            train_y = self.y_encoder(train_targets)  # (b, n, l, d)
            test_y = self.y_encoder(test_targets[..., :-1])  # (b, m, l - 1, d)
        else:
            train_y = encode(self.y_encoder, train_targets, test_targets)[0][:, :, None]  # (b, n, 1, d)
            test_y = test_x[:, :, None][:, :, :0]  # (b, m, 0, d)
        train = rearrange(torch.cat([train_x[:, :, None], train_y], 2), "b n l d -> b (n l) d")
        chunks = torch.cat([test_x[:, :, None], test_y], 2)  # (b, m, j, d)
        z, attn_losses = self.read(train, chunks, attach, attn_loss=attn_loss)

        if config.classifies:
            loss = example_losses(z, test_targets[..., None], config)
            correct = None
            if config.y_len == 1:
                correct = z[:, :, 0].argmax(-1) == test_targets[:, :, 0]
            elif judge and episodes.codebook is not None:
                correct = self.code_losses(train, test_x, episodes.codebook, attach).argmin(-1) == episodes.test_y
        else:
            z, loss, correct, _ = outcome(z[:, :, 0], test_targets, config)
        if attach is not None and config.distributed_loss_weighted:  # an early task could be tested at more places
            task = torch.arange(loss.shape[1], device=loss.device) // config.test_shots
            loss = loss * ((config.tasks - task) / ((config.tasks + 1) / 2)).view(-1, *[1] * (loss.ndim - 2))
        return Outcome(z, loss, correct, attn_losses)

    def read(
        self, train: Tensor, chunks: Tensor, attach: Tensor | None, sees: Tensor | None = None, attn_loss: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Tokens (b, p, d) and (b, m, j, d) -> outputs (b, m, j, outputs), and the attention losses.

        sees: (b, j, j), which of its chunk a token sees; by default itself and those before it.
        """
        p = train.shape[1]
        j = chunks.shape[2]
        device = train.device
        table = self.pos_enc["pe"]
        if sees is None:
            sees = torch.ones(1, j, j, dtype=torch.bool, device=device).tril()

        # Each chunk is placed right after the last train token that it sees.
        seen = None
        first = torch.full((1, 1, 1), p, device=device)
        if attach is not None:
            tokens_per_example = p // (self.config.tasks * self.config.train_shots)
            first = (attach[..., None] + 1) * tokens_per_example  # (b, m, 1)
            seen = rearrange(torch.arange(p, device=device) < first, "b m p -> b 1 m 1 p")
        chunks = chunks + table[first + sees.sum(-1)[:, None] - 1]
        x = torch.cat([train + table[:p], chunks.flatten(1, 2)], 1)  # (b, p + m j, d)

        sight = Sight(seen, sees[:, None, None])
        losses = []
        for layer in self.tf_layers:
            x, log_weights = layer(x, p, sight, test_only=layer is self.tf_layers[-1])  # nothing reads its train tokens
            if attn_loss:
                losses.append(attention_loss(log_weights, self.config))
        outputs = self.output(x).unflatten(1, (-1, j)).float()
        return outputs, torch.stack(losses) if attn_loss else None

    @torch.no_grad()
    def code_losses(self, train: Tensor, test_x: Tensor, codebook: Tensor, attach: Tensor | None) -> Tensor:
        """(b, m, t): each test example's loss if its label were each task's code."""
        config = self.config

        def chunks(tokens: Tensor) -> Tensor:
            embedded = repeat(self.y_encoder(tokens), "b j d -> b m j d", m=test_x.shape[1])
            return torch.cat([test_x[:, :, None], embedded], 2)

        if config.tf_attn == "favor" and config.favor_stabilize:  # then even the train tokens depend on the code
            z = torch.stack([self.read(train, chunks(code[:, :-1]), attach)[0] for code in codebook.unbind(1)], 2)
        else:
            tokens, sees, paths = prefix_tree(codebook, config.y_vocab)
            z = self.read(train, chunks(tokens), attach, sees)[0]
            z = z.take_along_dim(rearrange(paths, "b t l -> b 1 (t l) 1"), 2).unflatten(2, paths.shape[1:])
        return example_losses(z, repeat(codebook, "b t l -> b m t l 1", m=z.shape[1]), config).sum(-1)

    def advance_features(self, step: int, generator: torch.Generator) -> None:
        """Call before each training step, counted from 1. It redraws Performer's features when that is due."""
        for module in self.modules():
            if isinstance(module, RandomFeatures):
                module.feature_map_calls.fill_(step)
                if step > 1 and (step - 1) % self.config.favor_redraw == 0:
                    module.redraw(generator)


def prefix_tree(codebook: Tensor, vocabulary: int) -> tuple[Tensor, Tensor, Tensor]:
    """All codes as one chunk, in which they share the input's token and, while that saves any, their first tokens.

    Node 0 is the input. Returns the other nodes' tokens (b, j - 1), which nodes each sees (b, j, j), and the node that
    predicts each token of each code (b, t, l).
    """
    episodes, tasks, length = codebook.shape
    own = torch.arange(tasks, device=codebook.device).expand(episodes, -1)
    prefix = torch.zeros_like(own)
    paths = [torch.zeros_like(own)]
    nodes = 1
    for depth in range(1, length):
        if vocabulary**depth < tasks:  # a node for each possible prefix
            prefix = prefix * vocabulary + codebook[..., depth - 1]
        else:  # a node for each task
            prefix = own
        paths.append(nodes + prefix)
        nodes += min(vocabulary**depth, tasks)
    path = torch.stack(paths, -1)
    tokens = codebook.new_zeros(episodes, nodes).scatter(1, path[..., 1:].flatten(1), codebook[..., :-1].flatten(1))
    visits = F.one_hot(path, nodes).float()  # (b, t, l, j)
    sees = (visits.flatten(1, 2).mT @ visits.cumsum(2).flatten(1, 2)) > 0
    return tokens[:, 1:], sees | torch.eye(nodes, dtype=torch.bool, device=codebook.device), path
